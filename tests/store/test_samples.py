from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collage.store import samples as module
from collage.store.samples import MOST_SAMPLES, Samples


def call(length, number):
    return {"file": np.full(length, number, np.float32), "text": np.array(["größe"])}


def lengths(files):
    return Counter(len(np.load(file)["file"]) for file in files)


def test_many_calls_keep_few_files_with_the_rare_sizes_among_them(tmp_path):
    samples = Samples(tmp_path)
    for number in range(3000):
        samples.add(call({5: 1000, 2000: 1}.get(number, 50), number))
    assert lengths(samples.files()) == {50: MOST_SAMPLES - 2, 1000: 1, 1: 1}
    assert len((tmp_path / "calls.jsonl").read_text().splitlines()) < 120
    assert lengths(samples.mix(8)) == {50: 8} and len(set(samples.mix(8))) == 8


def test_the_mix_follows_the_calls_even_where_one_input_repeats(tmp_path):
    samples = Samples(tmp_path)
    for number in range(400):
        samples.add(call(10, 0) if number % 4 else call(500, number))
    with (tmp_path / "calls.jsonl").open("a") as file:
        file.write('{"calls": 99')
    assert lengths(samples.mix(8)) == {10: 6, 500: 2}


def test_a_decoders_prompts_are_kept_among_its_many_large_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES", 100_000)
    samples = Samples(tmp_path)
    for number in range(2000):
        past = np.zeros(number % 100 * 50, np.float32)
        samples.add({"file": past, "tokens": np.full(1 if len(past) else 30, number)})
    kept = lengths(samples.files())
    assert kept[0] >= MOST_SAMPLES // 4 and len(kept) > 10


def test_the_bytes_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES", 10_000)
    samples = Samples(tmp_path)
    for number in range(40):
        samples.add(call(5000 if number == 3 else 500, number))
    assert lengths(samples.files()) == {500: 4}


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300)), min_size=80, max_size=120))
def test_processes_that_share_the_calls_keep_what_one_would(tmp_path_factory, calls):
    alone = Samples(tmp_path_factory.mktemp("alone"))
    folder = tmp_path_factory.mktemp("shared")
    processes = [Samples(folder) for _ in range(3)]
    for number, (process, length) in enumerate(calls):
        processes[process].add(call(length, number))
    for number, (_, length) in reversed(list(enumerate(calls))):
        alone.add(call(length, number))
    assert [file.name for file in processes[0].files()] == [file.name for file in alone.files()]
