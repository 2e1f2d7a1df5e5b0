"""A tagger whose hidden states feed an arc-standard dependency parser.

    pip install conllu turkish-treebanks
    python examples/dependency_parser.py runs/parser [FILE.conllu ...]

One job trains the tagger. A second goes on from it, and trains both along the oracle's path.
Evaluation parses greedily on the device. Every tenth sentence is held out.

By default it reads the Turkish Web Treebank, by Tolga Kayadelen, Adnan Öztürel and Bernd Bohnet,
which Google has published under the Apache License 2.0.
"""

import importlib.metadata
import sys
import zlib
from pathlib import Path

import conllu
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhooks as jh

SHIFT, LEFT, RIGHT = range(3)
NONE = -1  # for a tag, a head or an action that is padding or unknown
LONGEST = 40  # words of a sentence to train on. All held-out ones are scored.
BUCKETS, ROWS, WIDTH = 1 << 14, 32, 96


# Sentences as arrays. Place 0 is the root, and the last place stands for no word.


def read_sentences(paths):
    sentences = []
    for path in paths:
        with open(path, encoding="utf-8-sig") as file:
            # The others are contractions and empty nodes, which have no head.
            sentences += [
                each.filter(id=lambda id: type(id) is int) for each in conllu.parse_incr(file)
            ]
    return list(filter(None, sentences))


def features_of(token):
    """Hashed, so that a word that was never seen still has its beginning and its end."""
    form = token["form"]
    word, is_joined = form.lower(), (token.get("misc") or {}).get("SpaceAfter") == "No"
    parts = word, word[:3], word[:5], word[-1:], word[-2:], word[-3:], word[-4:]
    shape = form[:1].isupper(), form[:1].isdigit(), is_joined
    return [zlib.crc32(f"{i} {part}".encode()) % BUCKETS for i, part in enumerate((*parts, shape))]


def oracle(heads):
    """Each action that builds the tree, with the four words that the parser sees before it.

    If arcs cross, it goes as far as it can.
    """
    stack, next_word, words = [0], 1, len(heads) - 1
    lacking = [heads.count(word) for word in range(words + 1)]
    while NONE not in heads[1:] and (next_word <= words or len(stack) > 1):
        seen = [*[-1, -1, *stack][-3:], next_word if next_word <= words else -1]
        may_reduce = len(stack) > 2 or (len(stack) == 2 and next_word > words)
        if len(stack) > 2 and heads[stack[-2]] == stack[-1] and not lacking[stack[-2]]:
            lacking[heads[stack.pop(-2)]] -= 1
            yield LEFT, seen
        elif may_reduce and heads[stack[-1]] == stack[-2] and not lacking[stack[-1]]:
            lacking[heads[stack.pop()]] -= 1
            yield RIGHT, seen
        elif next_word <= words:
            stack.append(next_word)
            next_word += 1
            yield SHIFT, seen
        else:
            return


def as_arrays(sentences, tags):
    count, longest = len(sentences), max(map(len, sentences))
    arrays = {
        "words": np.int32(list(map(len, sentences))),
        "features": np.zeros((count, longest + 2, 8), np.int32),
        "tags": np.full((count, longest + 2), NONE, np.int32),
        "heads": np.full((count, longest + 2), NONE, np.int32),
        "actions": np.full((count, 2 * longest), NONE, np.int32),
        "seen": np.zeros((count, 2 * longest, 4), np.int32),
    }
    for row, sentence in enumerate(sentences):
        heads = [NONE, *(NONE if token["head"] is None else token["head"] for token in sentence)]
        arrays["features"][row, 1 : len(heads)] = list(map(features_of, sentence))
        arrays["tags"][row, 1 : len(heads)] = [tags.index(token["upos"]) for token in sentence]
        arrays["heads"][row, : len(heads)] = heads
        for place, (action, seen) in enumerate(oracle(heads)):
            arrays["actions"][row, place], arrays["seen"][row, place] = action, seen
    return arrays


# The model


class Reader(nn.Module):
    """An LSTM in each direction."""

    @nn.compact
    def __call__(self, x, words):
        both = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(WIDTH)) for _ in range(2)))
        return (
            both(x, seq_lengths=words + 1) * (jnp.arange(x.shape[1]) <= words[:, None])[..., None]
        )


class Tagger(nn.Module):
    tags: int

    @nn.compact
    def __call__(self, batch, training):
        drop = nn.Dropout(0.25, deterministic=not training)
        drop_features = nn.Dropout(0.25, broadcast_dims=[3], deterministic=not training)
        x = drop_features(nn.Embed(BUCKETS, 64)(batch["features"])).sum(axis=2)
        hidden = drop(Reader()(drop(x), batch["words"]))
        return hidden, nn.Dense(self.tags)(hidden)


class Parser(nn.Module):
    def setup(self):
        self.reader = Reader()
        self.judge = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(3)])

    def __call__(self, hidden, batch):
        """The scores of the three actions, along the oracle's path."""
        return jax.vmap(self.scores)(self.read(hidden, batch), batch["seen"])

    def read(self, hidden, batch):
        return self.reader(hidden, batch["words"])

    def scores(self, vectors, seen):
        return self.judge(vectors[seen].reshape(*seen.shape[:-1], -1))


def parse(scores_of, vectors, words):
    """One sentence's heads, by always taking the best action that is allowed."""

    def act(carry, _):
        stack, depth, next_word, heads = carry
        third, second, top = (jnp.where(depth > i, stack[depth - 1 - i], -1) for i in (2, 1, 0))
        has_more = next_word <= words
        seen = jnp.stack([third, second, top, jnp.where(has_more, next_word, -1)])
        allowed = jnp.stack([has_more, depth > 2, (depth > 2) | ((depth == 2) & ~has_more)])
        action = jnp.where(allowed, scores_of(vectors, seen), -jnp.inf).argmax()
        head, child = jnp.where(action == LEFT, top, second), jnp.where(action == LEFT, second, top)
        shifted = stack.at[depth].set(next_word), depth + 1, next_word + 1, heads
        reduced = stack.at[depth - 2].set(head), depth - 1, next_word, heads.at[child].set(head)
        after = optax.tree.where(action == SHIFT, shifted, reduced)
        return optax.tree.where(allowed.any(), after, carry), None

    empty = jnp.zeros(len(vectors), int)
    return jax.lax.scan(act, (empty, 1, 1, empty), length=2 * len(vectors))[0][3]


def mean_loss(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return (losses * (labels != NONE)).sum() / jnp.maximum((labels != NONE).sum(), 1)


def main(workdir, *paths, epochs=(2, 3)):
    if not paths:
        paths = [
            f.locate()
            for f in importlib.metadata.files("turkish-treebanks")
            if f.suffix == ".conllu"
        ]
    sentences = read_sentences(paths)
    tags = sorted({token["upos"] for sentence in sentences for token in sentence})
    train = [each for i, each in enumerate(sentences) if i % 10 != 9 and len(each) <= LONGEST]
    if len(train) < ROWS:
        sys.exit(
            f"There are {len(train)} sentences to train on. Give CoNLL-U with at least {ROWS}."
        )
    train, held_out = as_arrays(train, tags), as_arrays(sentences[9::10], tags)
    tagger, parser = Tagger(len(tags)), Parser()

    def new_params():
        key, batch = jax.random.key(0), jax.tree.map(lambda array: array[:1], train)
        (hidden, _), params = tagger.init_with_output(key, batch, training=False)
        return {"tagger": params, "parser": parser.init(key, hidden, batch)}

    def loss_fn(params, batch, key, parses):
        hidden, logits = tagger.apply(params["tagger"], batch, training=True, rngs=key)
        losses = {"tagging": mean_loss(logits, batch["tags"])}
        if parses:
            scores = parser.apply(params["parser"], hidden, batch)
            losses["parsing"] = mean_loss(scores, batch["actions"])
        return sum(losses.values()), losses

    def eval_fn(state, batch):
        hidden, logits = tagger.apply(state.params["tagger"], batch, training=False)
        vectors = parser.apply(state.params["parser"], hidden, batch, method="read")
        scores_of = lambda *seen: parser.apply(state.params["parser"], *seen, method="scores")  # noqa: E731
        heads = jax.vmap(parse, (None, 0, 0))(scores_of, vectors, batch["words"])
        nexts = (jnp.arange(heads.shape[1]) + 1) % (batch["words"][:, None] + 1)
        right = {
            "tagged": logits.argmax(axis=2) == batch["tags"],
            "attached": heads == batch["heads"],
            "attached_to_next": nexts == batch["heads"],
        }
        words = batch["words"].sum()
        return {name: each.sum() / words for name, each in right.items()} | {"words": words}

    batches, result = jh.epochs(train, ROWS), None
    held_out = jh.epochs(held_out, 128, epochs=1, shuffle=False)
    for name, parses, length in zip(("tagger", "both"), (False, True), epochs, strict=True):
        steps = length * batches.steps_per_epoch
        optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps, alpha=0.05))
        result = jh.train(
            jh.make_step(loss_fn, optimizer),
            lambda: jh.make_state(new_params(), optimizer, frozen=() if parses else "^parser"),  # noqa: B023
            batches,
            steps=steps + (result.step if result else 0),
            seed=0,
            workdir=Path(workdir, name),
            start_from=result and jh.Fork(result, reset="^opt_state"),
            constants={"parses": parses},
            hooks=[jh.EvalHook(eval_fn, held_out, weight="words", every_epochs=1)],
        )
    scores = {
        name: result.metrics[f"eval/{name}"] for name in ("tagged", "attached", "attached_to_next")
    }
    print(
        "Of the held-out words, {tagged:.1%} get the right tag and {attached:.1%} the right head. "
        "Attaching each to the next gives {attached_to_next:.1%}.".format(**scores)
    )
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:] or ["runs/parser"])
