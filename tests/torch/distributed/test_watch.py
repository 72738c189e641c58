from tests.torch.distributed import watch_programs as programs
from tests.watching.rig import ORIGINS, Job, cases, where

CULPRITS = {"forward": 0, "backward": 3, "input": 1}


@cases(
    "wrapper, fault, accumulates",
    programs.WRAPPERS,
    CULPRITS,
    [False, True],
    default=[
        ("ddp", "input", True),
        ("ddp views", "forward", False),
        ("replicate", "backward", True),
        ("fsdp", "forward", False),
        ("fsdp1 hybrid", "backward", True),
    ],
)
def test_all_ranks_skip_and_name_the_rank(ranks, wrapper, fault, accumulates):
    culprit = CULPRITS[fault]
    skips = [(step == 1,) * 2 for step in range(3)]
    findings = [(*ORIGINS[fault], 1, culprit, [culprit], 1)]
    results = ranks.run(programs.one_rank_fails, wrapper, fault, culprit, accumulates)
    assert results == [(skips, findings)] * 4


SHARDED = ["fsdp", "fsdp1", "fsdp1 original"]


@cases(
    "wrapper, pattern",
    SHARDED,
    [(False, False, True), (True, False, True)],
    default=[
        ("fsdp", (False, False, True)),
        ("fsdp1", (True, False, True)),
        ("fsdp1 original", (False, False, True)),
    ],
)
def test_a_skipped_window_leaves_nothing_in_the_next(ranks, wrapper, pattern):
    assert ranks.run(programs.goes_on_after_a_skip, wrapper, pattern) == [(True, 3, ["sqrt"])] * 4


@cases("wrapper", SHARDED, default=[("fsdp",), ("fsdp1",)])
def test_a_replay_puts_unreduced_gradients_back(ranks, wrapper):
    assert ranks.run(programs.warning_changes_nothing, wrapper) == [(True, True)] * 4


def test_a_bad_shard_names_its_rank(ranks):
    assert ranks.run(programs.one_shard_is_bad) == [[("bad-weights", "body.0.weight", [2])]] * 4


@cases("wrapper", ["ddp", *SHARDED], default=[("ddp",), ("fsdp",), ("fsdp1 original",)])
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


@cases("wrapper", ["ddp", *SHARDED], default=[("fsdp",)])
def test_the_first_rank_warns_of_lost_updates_without_a_collective(ranks, wrapper):
    ((summary,), kinds_of_step), *others = ranks.run(programs.loses_updates, wrapper)
    assert summary.endswith("_flat_param" if wrapper == "fsdp1" else ": norm.weight")
    assert kinds_of_step == 1 and others == [([], 1)] * 3


@cases("wrapper", programs.WRAPPERS, default=[("ddp",), ("fsdp",)])
def test_all_ranks_skip_a_spike_and_name_its_rank(ranks, wrapper):
    found = [("loss-spike", [2], (5,)), ("gradient-spike", [1], (5,))]
    assert ranks.run(programs.one_rank_spikes, wrapper) == [([9, 10], found)] * 4
