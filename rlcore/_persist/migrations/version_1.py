"""From version 1, which stored attributes under their names and classes under their modules."""

from collections.abc import Sequence

from rlcore._persist.migrations.table import Change


def _unprefixed(keys: str, added: Sequence[str] = ()) -> Change:
    """These keys have lost their leading underscore."""
    return Change({f"_{key}": key for key in keys.split()}, added)


TAGS = {"GymnasiumEpisodes": "Episodes"}
CHANGES = {
    "AbstractEnv": _unprefixed("ledger"),
    "AbstractEnvWrapper": _unprefixed("multiplayer"),
    "AbstractLearner": _unprefixed("report learning_rate", added=["changes"]),
    "AbstractLogger": Change(added=["infos_seen"]),
    "Acting": Change(added=["asked", "chances"]),
    "Agent": _unprefixed("open"),
    "Algorithm": Change(added=["defaults"]),
    "Dataset": _unprefixed("spaces starts", added=["framing"]),
    "DynamicsLearner": Change(added=["replay"]),
    "EnvLanes": _unprefixed("readings"),
    "Evaluate": _unprefixed("steps evaluated_at", added=["builder", "watchers", "first_seed"]),
    "ForeignEnv": _unprefixed(
        "started next_seed start events", added=["reseeds", "data", "reset_options"]
    ),
    "FunctionWrapper": _unprefixed("f"),
    "GradientStep": Change(added=["layout", "norm", "optimizer"]),
    "GymnasiumEnv": _unprefixed("now maskable has_mask_method shows_mask"),
    "GymnasiumLanes": _unprefixed("next_seed ended fresh upcoming", added=["reset_options"]),
    "LeaEnv": _unprefixed(
        "dynamics state past member age reward ended disagreement", added=["exogenous", "replayed"]
    ),
    "LearnedPolicy": Change(added=["framing"]),
    "Ledger": Change(added=["step", "opening"]),
    "MaxTimeoutEnv": _unprefixed("steps"),
    "MultiAgentHook": _unprefixed("seating line_ups regulars"),
    "MultiAgentPolicy": _unprefixed("seed arrivals fixed seating line_ups regulars"),
    "ObservationFunctionEnv": _unprefixed("before shown"),
    "ObservedLanes": _unprefixed("f"),
    "OfflineLearner": Change(added=["framing"]),
    "OneStep": _unprefixed("ready held"),
    "PPOLearner": Change(added=["distribution"]),
    "PlayerLanes": _unprefixed("cut seat"),
    "PrioritizedSampler": _unprefixed("priorities sums highest seen"),
    "Progress": _unprefixed("recent score", added=["named_scores"]),
    "RecordDataset": _unprefixed("written open finished unwritten_steps"),
    "RecordVideo": _unprefixed("rate episodes size frames clips names", added=["waiting"]),
    "RepeatActionEnv": _unprefixed("paid"),
    "RewardsPerEpisode": _unprefixed("open"),
    "Rollout": _unprefixed("streams steps followers cuts latest"),
    "StackFramesEnv": _unprefixed("past"),
    "StateCachedEnv": _unprefixed("shown"),
    "StateTransformedEnv": _unprefixed("shown"),
    "StopOnReturn": _unprefixed("mean"),
    "Tally": _unprefixed("open"),
    "Trajectory": _unprefixed("due"),
    "TurnBasedPettingZooEnv": _unprefixed("current"),
    "VectorEnv": _unprefixed("now global_states last_actions"),
    "_Combined": _unprefixed("parts"),
    "_FileLog": _unprefixed("steps earlier_steps earlier_seconds"),
    "_Fixed": _unprefixed("policy"),
    "_LoggedPolicy": Change(added=["past"]),
    "_OnScores": _unprefixed("first"),
    "_PerLanePolicy": _unprefixed("seed"),
    "_PettingZooEnv": _unprefixed(
        "shows_mask probed observations rewards terminated truncated infos"
    ),
    "_RewardWrapper": _unprefixed("paid"),
}
