"""From version 1, which stored attributes under their names and classes under their modules."""

from rlcore._persist.migrations.table import Migration


def _bare(keys: str) -> dict[str, str]:
    return {f"_{key}": key for key in keys.split()}


MIGRATION = Migration(
    tags={"GymnasiumEpisodes": "Episodes"},
    renamed={
        "AbstractEnv": _bare("ledger"),
        "AbstractEnvWrapper": _bare("multiplayer"),
        "AbstractLearner": _bare("report learning_rate"),
        "Agent": _bare("open"),
        "Dataset": _bare("spaces starts"),
        "EnvLanes": _bare("readings"),
        "Evaluate": _bare("steps evaluated_at"),
        "ForeignEnv": _bare("started next_seed start events"),
        "FunctionWrapper": _bare("f"),
        "GymnasiumEnv": _bare("now maskable has_mask_method shows_mask"),
        "GymnasiumLanes": _bare("next_seed ended fresh upcoming"),
        "LeaEnv": _bare("dynamics state past member age reward ended disagreement"),
        "MaxTimeoutEnv": _bare("steps"),
        "MultiAgentHook": _bare("seating line_ups regulars"),
        "MultiAgentPolicy": _bare("seed arrivals fixed seating line_ups regulars"),
        "ObservationFunctionEnv": _bare("before shown"),
        "ObservedLanes": _bare("f"),
        "OneStep": _bare("ready held"),
        "PlayerLanes": _bare("cut seat"),
        "PrioritizedSampler": _bare("priorities sums highest seen"),
        "Progress": _bare("recent score"),
        "RecordDataset": _bare("written open finished unwritten_steps"),
        "RecordVideo": _bare("rate episodes size frames clips names"),
        "RepeatActionEnv": _bare("paid"),
        "RewardsPerEpisode": _bare("open"),
        "Rollout": _bare("streams steps followers cuts latest"),
        "StackFramesEnv": _bare("past"),
        "StateCachedEnv": _bare("shown"),
        "StateTransformedEnv": _bare("shown"),
        "StopOnReturn": _bare("mean"),
        "Tally": _bare("open"),
        "Trajectory": _bare("due"),
        "TurnBasedPettingZooEnv": _bare("current"),
        "VectorEnv": _bare("now global_states last_actions"),
        "_Combined": _bare("parts"),
        "_FileLog": _bare("steps earlier_steps earlier_seconds"),
        "_Fixed": _bare("policy"),
        "_OnScores": _bare("first"),
        "_PerLanePolicy": _bare("seed"),
        "_PettingZooEnv": _bare(
            "shows_mask probed observations rewards terminated truncated infos"
        ),
        "_RewardWrapper": _bare("paid"),
    },
    added={
        "AbstractLogger": ["infos_seen"],
        "Acting": ["asked", "chances"],
        "Evaluate": ["builder", "watchers", "first_seed"],
        "Dataset": ["framing"],
        "LearnedPolicy": ["framing"],
        "OfflineLearner": ["framing"],
        "_LoggedPolicy": ["past"],
        "DynamicsLearner": ["replay"],
        "LeaEnv": ["exogenous", "replayed"],
        "Ledger": ["step", "opening"],
        "Progress": ["named_scores"],
        "RecordVideo": ["waiting"],
        "ForeignEnv": ["reseeds", "data", "reset_options"],
        "GymnasiumLanes": ["reset_options"],
        "AbstractLearner": ["changes"],
        "GradientStep": ["layout", "norm", "optimizer"],
        "Algorithm": ["defaults"],
        "PPOLearner": ["distribution"],
    },
)
