"""The rankings of a `Comparison` as tables: the names of the columns, and then the rows."""

from typing import Any

from jaxhooks.config import as_text
from jaxhooks.population.groups import lacks_in_words
from jaxhooks.reports.comparison import workdirs_in_short
from jaxhooks.reports.endings import ending_in_words

_MOST_LETTERS = 40  # of a setting


def cells_of_rows(ranking: dict[str, Any]) -> list[list[str]]:
    has_members = any("member" in job for job in ranking["jobs"])
    has_endings = any("failed_at" in job for job in ranking["jobs"])
    head = ["workdir", *["member"] * has_members, *ranking["settings"]]
    for metric, best in ranking["best"].items():
        head += [f"last {metric}", "step", f"best ({best})", "step"]
    rows = [head + ["ended"] * has_endings]
    for job in ranking["jobs"]:
        settings = {name: as_text(value) for name, value in job["settings"].items()}
        row = [
            job["workdir"],
            *[str(job.get("member", "-"))] * has_members,
            *(_shortened(settings.get(name, "-")) for name in ranking["settings"]),
        ]
        for scores in job["metrics"].values():
            for which in ("last", "best"):
                is_known = scores and scores[which] is not None
                row += [f"{scores[which]:.6g}", str(scores[f"{which}_step"])] if is_known else "--"
        rows.append(row + [ending_in_words(job)] * has_endings)
    return rows


def _shortened(text: str) -> str:
    return text if len(text) <= _MOST_LETTERS else f"...{text[3 - _MOST_LETTERS :]}"


def cells_of_groups(ranking: dict[str, Any]) -> list[list[str]]:
    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:.6g}"

    head = ["workdir", *ranking["settings"], "count"]
    for metric, best in ranking["best"].items():
        head += [f"median last {metric}", "25%", "75%", "step", f"median best ({best})"]
    rows = [[*head, "ended"]]
    for group in ranking["groups"]:
        count = len(group["jobs"])
        settings = {name: as_text(value) for name, value in group["settings"].items()}
        row = [
            workdirs_in_short([*dict.fromkeys(job["workdir"] for job in group["jobs"])]),
            *(_shortened(settings.get(name, "-")) for name in ranking["settings"]),
            str(count),
        ]
        for scores in group["metrics"].values():
            steps = " to ".join(map(str, dict.fromkeys(scores["last_steps"] or "-")))
            row += map(number, [scores["last"], *scores["last_quartiles"]])
            row += [steps, number(scores["best"])]
        scored = next(
            (each["scored"] for each in group["metrics"].values()), count - group["failed"]
        )
        rows.append(
            [*row, lacks_in_words(count, group["failed"], count - group["failed"] - scored)]
        )
    has_endings = any(row[-1] for row in rows[1:])
    return rows if has_endings else [row[:-1] for row in rows]
