"""Takes passwords, tokens and keys out of settings and text, before they are stored or shown.

A secret is known by the name that it goes under, by its place in a URL, or by its issuer's prefix.
Where a name leaves doubt, as `lang_token` does, the look of the value decides.
Redacting twice changes nothing more, so what was stored with its secrets compares equal afterwards.

The launcher imports no jaxhooks, and has this file through a link: use only the standard library.

What counts as a secret:

- Under a telling name, such as `token`, `apiKey` or `db_pw`, any string, and under `password` an
  integer of three digits or more. A setting about one, such as `password_file` or `token_type`,
  stays.
- Under a doubtful name, such as `lang_token` or `pass`, a string that is neither markup nor a few
  short words. A tokenizer's usual settings stay.
- Under a name that only hints, such as `key`, a long string that looks random.
- Anywhere, a URL's password, a private key, and a token with a prefix such as `hf_` or `ghp_`.

A name also counts beside its value, as in a pair or `{"name": ..., "value": ...}`, and in a text,
as in `?token=` or `--api-key`. A folder such as `runs/token=bpe/seed=1` stays.
"""

import re
from itertools import pairwise
from typing import Any

REDACTED = "<redacted>"


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PASSWORDS = _set_of("password passwd passphrase")
_SECRETS = _set_of("secret credential auth authorization cookie webhook pw pwd")
# These have other meanings too, and are surely secret only beside an owner, as in `hf_token`.
_AMBIGUOUS = _set_of("key keys token tokens pass")
_OWNERS = _set_of(
    "api access secret private auth oauth account subscription license signing encryption ssh "
    "master app client service refresh bearer session admin db database pg postgres mysql mongo "
    "redis smtp ftp proxy aws azure gcp hf huggingface hub wandb mlflow comet neptune kaggle "
    "openai anthropic github gitlab gh slack discord telegram vault pypi"
)
# A name that ends in one of these says something about a secret, as `password_file` does.
_PROPERTIES = _set_of(
    "file filename path dir folder url uri endpoint host port name id env var header type kind "
    "method mode scheme provider format policy size dim len length count limit rate prob weight "
    "ttl timeout expiry column field label dataset split prompt"
)
_COUNTS = _set_of("n num min max")
_TOKENIZER_ROLES = _set_of(
    "bos eos sos pad padding unk unknown oov sep cls mask eot eod eol start end stop blank special "
    "sentinel placeholder delimiter prefix suffix middle image audio video class first last next "
    "per space newline instance initializer"
)
_DATABASES = ("postgres", "mysql", "mariadb", "mssql", "oracle", "mongodb", "redis", "amqp")
_RUN_TOGETHER = re.compile(  # such as clientsecret or hftoken
    rf"(.*)({'|'.join(_PASSWORDS)}|secret)s?|({'|'.join(_OWNERS)}|)(key|token|pass|pwd?)s?"
)

# The bounds in these patterns keep the time linear.
_ISSUED = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-(?=[\w-]{0,20}[A-Za-z0-9]{16})[\w-]{30,}|xox[abprs]-[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w.-]{20,}|wandb_v1_\w{30,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
)
_URL_USER = re.compile(r"""(https?://)[^\s/:'"]{1,256}@""")
_URL_PASSWORD = re.compile(
    r"""(?P<start>(?P<scheme>\b[\w+]{1,32}|)://[^\s/:@'"\[]{0,256}:)"""
    r"""(?P<password>((?!://|',)[^\s"]){1,2048})@(?!sha\d+:)"""  # an image's digest is no host
)
_NAMED = re.compile(
    r"""(?<![\w.-]) (?P<name>[\w.-]{1,80}+) (?:
        ["']?,?\s{1,32}["']?value["']?[:=][ ]?  # {"name": "HF_TOKEN", "value": ...}
        | =
        | [ ]=[ ](?=[^\s"'(\[]+(?:[\r\n]|\\n|\Z))  # as in an INI file, but not in code
        | ["']?[ ]?[=:][ ]?(?=["'])
        | (?P<colon>:[ \t]{1,32})
        | (?P<space>[ ])(?!-)
    )""",
    re.VERBOSE,
)
# In each of these, the group is the value.
_QUOTED = re.compile(r"""["']((?<=")[^"\n]+|(?<=')[^'\n]+)""")
_WORD = re.compile(r"""(<redacted>(?=\\n)|[^\s&;,)'"]+)""")
_AFTER_SCHEME = re.compile(rf"(?:(?:Basic|Bearer|Token) )?{_WORD.pattern}")
_REST_OF_LINE = re.compile(r"([^\r\n]+)")
_REST_OF_FIELD = re.compile(r"""([^\r\n,}'"]+)""")
_MOST_JUDGED = 256  # characters on either side of a name in a text


def redacted(value: Any, name: str = "") -> Any:
    """A copy of plain data, such as a config or a command's words, without its secrets.

    `name` is the value's path, with slashes. So a flattened config is redacted as the nested one.
    """
    if isinstance(value, dict):
        return {
            redacted_text(key): _redacted_item(item, f"{name}/{key}", _label_of(key, value))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return _redacted_list(value, name)
    if _is_secret(name, value):
        return REDACTED
    return redacted_text(value) if isinstance(value, str) else value


def redacted_text(text: str) -> str:
    text = _ISSUED.sub(REDACTED, text)
    text = _URL_PASSWORD.sub(_without_password, text)
    text = _URL_USER.sub(rf"\1{REDACTED}@", text)
    kept = []
    kept_from = 0
    shown = ""  # the end of what is kept so far, so that no secret sways how the next is judged
    for named in _NAMED.finditer(text):
        if named.start() < kept_from:
            continue
        before = shown + text[max(kept_from, named.start() - _MOST_JUDGED) : named.start()]
        secret = _secret_after(named, before[-_MOST_JUDGED:])
        if secret:
            kept.append(text[kept_from : secret.start(1)] + REDACTED)
            kept_from = secret.end(1)
            shown = (shown + kept[-1])[-_MOST_JUDGED:]
    return "".join(kept) + text[kept_from:]


def _redacted_item(item: Any, name: str, label: Any) -> Any:
    """`label` is a second name, which a neighbouring item gives to this one."""
    if isinstance(label, str) and re.fullmatch(r"[\w.-]+", label) and _is_secret(label, item):
        return REDACTED
    return redacted(item, name)


def _label_of(key: str, mapping: dict[str, Any]) -> Any:
    """The name that stands beside a value, as in `{"name": "HF_TOKEN", "value": ...}`."""
    parent, slash, last = key.rpartition("/")
    for label in {"value": ("name", "key"), "Value": ("Name", "Key")}.get(last, ()):
        if parent + slash + label in mapping:
            return mapping[parent + slash + label]
    return None


def _redacted_list(items: list[Any], name: str) -> list[Any]:
    """A flag names the word after it, and in a list of pairs the first item names the second."""
    shown = []
    for before, item in pairwise([None, *items]):
        if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            shown.append([redacted(item[0], name), _redacted_item(item[1], name, item[0])])
        elif _is_flag(before) and not _is_flag(item):
            shown.append(_redacted_item(item, name, before))
        else:
            shown.append(redacted(item, name))
    return shown


def _is_flag(word: Any) -> bool:
    return isinstance(word, str) and word.startswith("--")


def _without_password(url: re.Match[str]) -> str:
    """`://a:123/b@c` is a host, a port and a path, except that a database's name has no @."""
    if url["password"].endswith(f":{REDACTED}"):  # that of a URL within this one
        return url[0]
    is_database = url["scheme"].startswith(_DATABASES)
    port = r"\d+[/,?].*=" if is_database else r"\d+[/,?]"
    return url[0] if re.match(port, url["password"]) else f"{url['start']}{REDACTED}@"


def _secret_after(named: re.Match[str], before: str) -> re.Match[str] | None:
    """The value that follows a name in a text, if it is a secret."""
    name = named["name"]
    if named["space"] and not _is_flag(name):
        return None
    text = named.string
    if text.startswith(("'", '"'), named.end()):
        pattern = _QUOTED
    else:
        pattern = _pattern_after_colon(before) if named["colon"] else _WORD
    found = pattern.match(text, named.end(), named.end() + _MOST_JUDGED)
    if not (found and _is_secret(name, _as_value(found[1].strip()))):
        return None
    if pattern is _AFTER_SCHEME and found.start(1) == named.end() and _is_plain(found[1]):
        return None  # the sentence goes on
    if pattern is _WORD and _is_folder(before, name, found[1]):
        return None
    return pattern.match(text, named.end())


def _pattern_after_colon(before: str) -> re.Pattern[str]:
    """How far a value reaches: in YAML or a header, in a quoted header or braces, or in prose."""
    line = before.rpartition("\n")[2].strip(" \t-")
    if not line:
        return _REST_OF_LINE
    if line.endswith("{") or before.endswith(("'", '"')) or ("{" in line and line.endswith(",")):
        return _REST_OF_FIELD
    return _AFTER_SCHEME


def _is_folder(before: str, name: str, value: str) -> bool:
    """Whether `name=value` is a sweep's folder, as in `runs/token=bpe/seed=1`."""
    words = _words(name)
    if words[-1:] != ["token"] or _OWNERS.intersection(words):
        return False
    if "/" in re.split(r"""[\s?&;#'"]""", before)[-1]:
        return not _is_random(value.partition("/")[0])
    return bool(re.match(r"[\w.-]+/[\w.-]+=[^=]", value)) and not _is_random(value)


def _as_value(text: str) -> Any:
    """What a word in a text stands for, as far as `_is_secret` tells values apart."""
    if text.lower() in ("none", "null", "true", "false"):
        return None
    if re.fullmatch(r"0|-?[1-9]\d{0,11}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d{1,12}(\.\d+|(\.\d+)?e[-+]\d+)", text) else text


def _is_secret(name: str, value: Any) -> bool:
    """Judges a value by its own name, and then by the names of the mappings that hold it."""
    if not isinstance(value, str | int) or isinstance(value, bool) or value == "":
        return False
    *parents, words = (_words(part) for part in name.split("/"))
    if isinstance(value, int):
        return _is_pin(parents, words, value)
    if words == ["pwd"] and re.match(r"~?/|[A-Z]:\\", value):  # the working directory
        return False
    if _is_secret_text(words, value):
        return True
    if parents and len(words) == 1 and _has_owner(parents[-1][-1:] + words):  # as wandb/key
        return True
    return any(_holds_secret(parent, words, value) for parent in parents if parent)


def _is_pin(parents: list[list[str]], words: list[str], number: int) -> bool:
    """Only a password can be a number. A small one is an index, such as a label's."""
    if abs(number) < 100 or not words or words[0] in _COUNTS or words[-1] in _PROPERTIES:
        return False
    if words[-1] in ("pw", "pwd", "pass"):
        return words[-1] == "pwd" or _has_owner([*(parents[-1] if parents else []), *words])
    return any(_PASSWORDS.intersection(part[-1:]) for part in [*parents, words])


def _is_secret_text(words: list[str], value: str) -> bool:
    if words[-2:] in (["webhook", "url"], ["amz", "signature"], ["goog", "signature"]):
        return True
    if not words or words[-1] in _PROPERTIES:
        return False
    if words in (["token"], ["sig"]) or words[-2:] == ["user", "pass"]:
        return True
    if words[-1] in _SECRETS or _PASSWORDS.intersection(words) or _has_owner(words):
        return True
    if words[-1] == "token":
        return words[-2] not in _TOKENIZER_ROLES and not _is_plain(value)
    if words == ["pass"]:
        return not _is_plain(value)
    may_tell = words == ["key"] or not (_SECRETS | {"token", "pass"}).isdisjoint(words)
    return may_tell and _is_random(value)


def _has_owner(words: list[str]) -> bool:
    """Whether a key, a token or the like is somebody's, as in `api_key_2` or `token_hf`."""
    for first, second in pairwise(words):
        if first in _OWNERS and (second in _AMBIGUOUS or second in ("pw", "pwd", "secret")):
            return True
    # `token_hf` is a secret, and `token_access_order` is not.
    return len(words) > 1 and words[-2] in _AMBIGUOUS | _SECRETS and words[-1] in _OWNERS


def _holds_secret(parent: list[str], words: list[str], value: str) -> bool:
    """Whether a value is secret for being in a mapping such as `credentials` or `api_keys`."""
    kind = parent[-1]
    if not (kind in _SECRETS | _PASSWORDS or _has_owner(parent[-2:])):
        return False
    is_account = kind == "auth" and words in (["user"], ["username"])
    if is_account or _PROPERTIES.intersection(words[-1:]):
        return _is_random(value)
    return kind != "cookie" or not (_is_plain(value) or value.startswith("/"))


def _is_plain(value: str) -> bool:
    """Whether a text is markup such as `<s>`, or a few words and small numbers as in `eng_Latn`."""
    if re.fullmatch(r"<.*>|\[.*\]", value.strip(), re.DOTALL):
        return True
    parts = re.findall(r"[A-Za-z0-9]+", value.replace(REDACTED, " "))
    are_words = all(re.fullmatch(r"[A-Z]?[a-z]+|[A-Z]+|\d{1,3}", part) for part in parts)
    return are_words and sum(map(len, parts)) < 16


def _is_random(value: str) -> bool:
    """Whether a text holds a UUID, or a long run of letters and digits that is no word."""
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    if any(len(run) >= 24 or len(re.findall(r"\d+", run)) > 1 for run in runs):
        return True
    return bool(re.search(r"[0-9a-f-]{36}", value))


def _words(name: str) -> list[str]:
    """`apiKey`, `API-KEY`, `apikey` and `api_key_2` all become `["api", "key"]`."""
    words: list[str] = []
    for word in map(str.lower, re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-80:])):
        joined = _RUN_TOGETHER.fullmatch(word)
        if joined and word not in ("keys", "tokens"):  # alone, these are a model's
            words += filter(None, joined.groups())
        else:
            words.append(word[:-1] if word in ("credentials", "cookies") else word)
    return words
