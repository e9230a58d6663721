"""The tables of generation, from what `race.py` has measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.sections import table

Row = Mapping[str, Any]


def generation_tables(results: Mapping[str, Any]) -> Iterator[str]:
    for model, result in results.items():
        rows, bandwidth = result["rows"], float(np.median(result["bandwidths"]))
        seconds: dict[str, Any] = {}
        for row in rows:  # A peer with two settings gets the better one for each figure.
            own = np.array([_seconds(each, result["is_speech"]) for each in row["rounds"]])
            other = seconds.get(row["name"], own)
            seconds[row["name"]] = np.where(np.median(own, 0) < np.median(other, 0), own, other)
        figures = (
            ["Whole, ms", "Tokens/s"] if result["is_speech"] else ["Tokens/s at 128", "at 1,024"]
        )
        same = "Word errors" if result["is_speech"] else "Same tokens"
        lines = (
            [
                name,
                *_speeds(row, seconds, result["is_speech"]),
                *_rest(row, rows[0], result),
                _share(row, seconds[name], bandwidth, result),
            ]
            for name, row in {row["name"]: row for row in rows}.items()
        )
        yield f"### {model}"
        yield table(
            ["", "First token, ms", *figures, "KL", same, "Peak MB", "Of the bandwidth"], lines
        )
        baselines = {row["name"].strip("*"): row["baseline"] for row in rows if row["baseline"]}
        others = [
            f"The speed-ups of *{n}* are over {b}."
            for n, b in baselines.items()
            if not n.startswith(f"{b},")
        ]
        yield " ".join(
            [
                f"Memory gave {bandwidth / 1e9:.0f} GB/s.",
                *others,
            ]
        )


def _seconds(calls: Sequence[Sequence[float]], is_speech: bool) -> list[float]:
    """To the first token, and for a token at each context. For speech, the whole comes second."""

    def per_token(stamps: Sequence[float]) -> float:
        return (stamps[-1] - stamps[0]) / (len(stamps) - 1) if stamps[1:] else np.nan

    if not is_speech:
        return [calls[0][0], *map(per_token, calls[1:])]
    each = [(own[0] if own[1:] else np.nan, own[-1], per_token(own)) for own in calls]
    return list(np.mean(each, axis=0))


def _speeds(row: Row, seconds: Mapping[str, Any], is_speech: bool) -> Iterator[str]:
    for column, own in enumerate(seconds[row["name"]].T):
        middle = np.median(own)
        text = f"{1e3 * middle if column <= is_speech else 1 / middle:.0f}"
        if row["baseline"] and np.isfinite(
            ratio := np.median(seconds[row["baseline"]][:, column] / own)
        ):
            text += f", **{ratio:.2f}x**"
        yield text if np.isfinite(middle) else ""


def _rest(row: Row, exact: Row, result: Mapping[str, Any]) -> list[str]:
    if result["is_speech"]:
        errors = sum(map(_edits, row["words"], exact["words"]))
        same = f"{errors} of {sum(map(len, exact['words']))}"
    else:
        pairs = list(zip(row["tokens"], exact["tokens"], strict=True))
        same = f"{sum(own == other for own, other in pairs)} of {len(pairs)}"
    kl = "" if row["kl"] is None or row is exact else f"{row['kl']:.2g}"
    return [kl, same, f"{row['megabytes']:.0f}"]


def _share(row: Row, seconds: Any, bandwidth: float, result: Mapping[str, Any]) -> str:
    step = np.median(seconds[:, 2 if result["is_speech"] else 1])
    return f"{row['step_bytes'] / step / bandwidth:.0%}" if row["step_bytes"] else ""


def _edits(words: Sequence[str], expected: Sequence[str]) -> int:
    """Levenshtein's distance."""
    costs = list(range(len(expected) + 1))
    for count, word in enumerate(words, 1):
        above, costs = costs, [count]
        for i, wanted in enumerate(expected):
            costs.append(min(above[i] + (word != wanted), above[i + 1] + 1, costs[i] + 1))
    return costs[-1]
