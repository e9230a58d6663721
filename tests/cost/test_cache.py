import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from collage.cli.main import main
from collage.cost import Candidate, Invalid, Seconds, Unknown
from collage.cost.cache import Cache
from collage.cost.cached import CachedEstimator
from collage.plan.cost import Starved
from tests.search import tiny


@pytest.fixture
def cache(tmp_path):
    with closing(Cache(tmp_path / "one")) as cache:
        yield cache


def relu_in(text, name="a"):
    return Candidate(tiny.region(tiny.graph(text), name), "npu")


def ask(cache, candidate, cost, context=""):
    """The answer in a new run whose own estimator says `cost`, and the hits."""
    estimator = CachedEstimator(tiny.Priced(lambda _: cost), cache, lambda *_: context)
    return dict(estimator.estimate([candidate]))[candidate], estimator.hits


@pytest.mark.parametrize(
    ("cost", "kept", "shared", "hits"),
    [
        (Seconds(1, 0.1), True, True, 1),
        (Invalid("crashes"), True, False, 1),
        (Starved("MemoryError"), False, False, 0),
        (Invalid("it did not finish in 20 s"), False, False, 0),  # as release 0.1.0 stored it
        (Unknown("too small", settled=True), True, False, 0),
        (Unknown("out of budget"), False, False, 0),
    ],
)
def test_what_is_remembered_and_for_which_models(cache, cost, kept, shared, hits):
    here, elsewhere, fresh = relu_in("a=Relu(x)"), relu_in(tiny.CHAIN), Seconds(7)
    assert ask(cache, here, cost) == (cost, 0)
    assert ask(cache, here, fresh, "another version") == (fresh, 0)
    assert ask(cache, here, fresh) == (cost if kept else fresh, hits)
    assert ask(cache, elsewhere, fresh)[0] == (cost if shared else fresh)


def test_what_a_budget_did_not_reach_waits_for_another_budget(cache):
    def ask_within(budget, cost):
        estimator = CachedEstimator(tiny.Priced(lambda _: cost), cache, lambda *_: "", budget)
        return dict(estimator.estimate([candidate]))[candidate]

    candidate, late = relu_in("a=Relu(x)"), Unknown("out of budget")
    assert ask_within(60, late) == ask_within(60, Seconds(1)) == late
    assert ask_within(90, Seconds(2)) == ask_within(60, Seconds(3)) == Seconds(2)


def test_a_busy_machines_price_is_not_remembered(cache):
    candidate, inner = relu_in("a=Relu(x)"), tiny.Priced(lambda _: Seconds(9))
    list(CachedEstimator(inner, cache, lambda *_: "", None, lambda: True).estimate([candidate]))
    assert ask(cache, candidate, Seconds(1)) == (Seconds(1), 0)


def test_another_models_time_does_not_clear_a_failure(cache):
    ask(cache, relu_in("a=Relu(x)"), Invalid("crashes"))
    ask(cache, relu_in(tiny.CHAIN), Seconds(1))
    assert ask(cache, relu_in("a=Relu(x)"), Seconds(2))[0] == Invalid("crashes")


def test_what_this_run_measured_is_no_hit(cache):
    inner = tiny.Priced(lambda _: Seconds(1))
    estimator = CachedEstimator(inner, cache, lambda *_: "")
    for name in "ab":
        assert len(list(estimator.estimate([relu_in(tiny.CHAIN, name)]))) == 1
    assert (len(inner.asked), estimator.hits) == (1, 0)


def test_list_export_merge_and_clear(cache, tmp_path, capsys):
    def command(folder, *words, status=0):
        call = ["cache", *map(str, words), "--cache", str(tmp_path / folder), "--json"]
        assert main(call) == status
        return json.loads(capsys.readouterr().out)

    ask(cache, relu_in("a=Relu(x)"), Seconds(0.5))
    cache.put("object", "key", "a kernel", b"code")
    shared = tmp_path / "shared.sqlite"
    assert command("one", "export", shared) == {"exported": 2}
    assert [command("two", "merge", shared) for _ in "12"] == [{"merged": 1}, {"merged": 0}]
    [record] = command("two", "list")["records"]
    assert (record["subject"], record["value"]["value"]) == ("npu: Relu", 0.5)
    assert command("one", "clear") == {"cleared": 2}
    assert command("one")["records"] == []
    shared.write_text("junk" * 100)
    for path in (shared, tmp_path / "missing"):
        assert "Cannot merge" in command("two", "merge", path, status=2)["error"]


@pytest.mark.parametrize("start", [0, 4096], ids=["header", "pages"])
def test_a_corrupt_cache_is_set_aside(cache, start):
    cache.put("cost", "key", "", 1)
    cache.close()
    data = cache.path.read_bytes()
    cache.path.write_bytes(data[:start].ljust(len(data), b"\xff"))
    with pytest.warns(UserWarning, match="set aside"), closing(Cache(cache.path.parent)) as new:
        assert new.remember("cost", "key", "", lambda: 2) == 2
    assert len(list(cache.path.parent.glob("*.corrupt-*"))) == 1


WRITER = """
import sys
from collage.cost.cache import Cache
print(flush=True)
input()
cache = Cache(sys.argv[1])
for number in range(100):
    cache.put("cost", f"{sys.argv[2]} {number}", "", number)
    assert cache.remember("cost", f"both {number}", "", lambda: number) == number
"""


def test_two_processes_share_one(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, n], **pipes) for n in "ab"]
    for writer in writers:  # Both have started before either opens the cache.
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    with closing(Cache(tmp_path)) as cache:
        assert len(cache.records()) == 300


def test_a_reader_never_sees_a_record_with_the_next_ones_checksum(cache):
    cache.put("cost", "key", "", 1)
    seen = []
    with closing(Cache(cache.path.parent)) as other:
        cache._database.set_trace_callback(lambda _: seen.append(other.get("cost", "key")))
        cache.put("cost", "key", "", 2)
        cache._database.set_trace_callback(None)
        assert set(seen) == {1} and other.get("cost", "key") == 2


@pytest.mark.parametrize("damaged", [b'["kept"}', b'["kep\xff"]'])
def test_a_corrupt_record_is_worked_out_again(cache, damaged):
    cache.put("cost", "key", "", ["kept"])
    cache.close()
    cache.path.write_bytes(cache.path.read_bytes().replace(b'["kept"]', damaged))
    with pytest.warns(UserWarning, match="corrupt"), closing(Cache(cache.path.parent)) as new:
        assert new.remember("cost", "key", "", lambda: 2) == new.get("cost", "key") == 2


@pytest.mark.filterwarnings("ignore:.*corrupt")
def test_a_flipped_bit_anywhere_gives_the_stored_value_or_none(cache, tmp_path):
    stored = {"object": bytes(range(256)), "cost": {"value": 0.125}, "profile": [0.5, 0.25]}
    for kind, value in stored.items():
        cache.put(kind, "key", "subject", value)
    cache.close()
    sound, chance, lost = cache.path.read_bytes(), random.Random(0), set()
    used = [offset for offset, byte in enumerate(sound) if byte and offset >= 100]
    for offset in chance.sample(used, 600):
        damaged = bytearray(sound)
        damaged[offset] ^= 1 << chance.randrange(8)
        cache.path.write_bytes(damaged)
        with closing(Cache(cache.path.parent)) as reopened:
            found = {kind: reopened.get(kind, "key") for kind in stored}
            reopened.records()
            reopened.put("cost", "key", "subject", 1)
        assert all(found[kind] in (stored[kind], None) for kind in stored)
        lost.update(kind for kind in stored if found[kind] is None)
    assert lost == set(stored)


@pytest.mark.parametrize("value", ["null", "3", '{"value": "fast"}', '{"value": -1}', '{"a": 1}'])
def test_a_senseless_record_without_a_checksum_is_measured_again(value, cache):
    ask(cache, relu_in("a=Relu(x)"), Seconds(1))
    with closing(sqlite3.connect(cache.path)) as database, database:
        database.execute("DROP TABLE checksums")
        database.execute("UPDATE records SET value = ?", (value,))
    with pytest.warns(UserWarning, match="corrupt"), closing(Cache(cache.path.parent)) as old:
        assert ask(old, relu_in("a=Relu(x)"), Seconds(2)) == (Seconds(2), 0)
