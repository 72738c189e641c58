import pytest

from tests.torch.distributed import watch_programs as programs
from tests.watching.rig import ORIGINS, Job, where


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize(("fault", "culprit"), [("forward", 0), ("backward", 3), ("input", 1)])
@pytest.mark.parametrize("wrapper", programs.WRAPPERS)
def test_all_ranks_skip_and_name_the_rank(ranks, wrapper, fault, culprit, accumulates):
    skips = [(step == 2,) * 2 for step in range(4)]
    findings = [(*ORIGINS[fault], 2, culprit, [culprit], 1)]
    results = ranks.run(programs.one_rank_fails, wrapper, fault, culprit, accumulates)
    assert results == [(skips, findings)] * 4


def test_a_bad_shard_names_its_rank(ranks):
    assert ranks.run(programs.one_shard_is_bad) == [[("bad-weights", "body.0.weight", [2])]] * 4


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_ranks_replay_their_files_together(ranks, wrapper, tmp_path):
    results = ranks.run(programs.saved_and_replayed, wrapper, tmp_path)
    assert results == [("sqrt", "backward", 1, 1, [1], 1)] * 4
    if wrapper == "ddp":
        alone = Job().watched.replay(tmp_path / "step-000001-rank1.safetensors")
        assert where(alone) == ORIGINS["backward"]


def test_a_scalers_overflows_change_nothing(ranks):
    watched = ranks.run(programs.overflows, True)
    assert watched == ranks.run(programs.overflows, False)
    assert watched[0][1] < 2**17


def test_a_clean_step_adds_one_collective(ranks):
    assert ranks.run(programs.collectives_added) == [1] * 4
