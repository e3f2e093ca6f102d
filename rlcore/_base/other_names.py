"""Other libraries' names for settings and flags, and what to use here in their place."""

from collections.abc import Collection

from rlcore._base.checks import suggestion

_TABLE = {
    "lr lr_schedule policy_lr": ["learning_rate"],
    "discount discount_factor": ["gamma"],
    "net_arch hidden_sizes": ["hidden"],
    "policy_kwargs": ["hidden", "activation", "network"],
    "exploration_fraction": ["exploration_steps"],
    "epsilon exploration_rate": ["exploration_initial_eps", "exploration_final_eps"],
    "start_e": ["exploration_initial_eps"],
    "end_e": ["exploration_final_eps"],
    "train_frequency": ["train_freq"],
    "target_network_frequency": ["target_update_interval"],
    "num_steps": ["n_steps"],
    "update_epochs": ["n_epochs"],
    "clip_coef": ["clip_range"],
    "total_timesteps n_timesteps timesteps": ["steps", "the stop condition StopAfterNSteps"],
    "n_envs num_envs": ["lanes", "an env from make_vec"],
    "env_id": ["env"],
    "eval_freq": ["eval_every", "the Evaluate hook"],
    "n_eval_episodes": ["eval_episodes", "the Evaluate hook"],
    "save_freq": ["checkpoint_every", "the Checkpoint hook"],
    "log_folder logdir": ["out", "the CSVLog hook"],
    "tensorboard_log": ["out", "the TensorBoard hook"],
    "demonstrations": ["fit(agent, dataset, stop) before the run"],
    "trained_agent": ["init_from"],
    "verbose": ["the Progress hook"],
    "explorer": ["agent.policy.explorer = ..."],
    "sampler": ["agent.trajectory.sampler = ..."],
    "storage replay_buffer_class": ["agent.trajectory.buffer = ..."],
}
OUR_NAMES = {theirs: ours for names, ours in _TABLE.items() for theirs in names.split()}
"""By another library's name, the settings to use here. A phrase says what to do in Python."""


def hint_for(name: str, known: Collection[str], in_python: bool = False) -> str:
    """Say which of the `known` settings or flags an unknown name may mean, or return nothing."""
    spelt = {_as_setting(each): each for each in known}
    ours = OUR_NAMES.get(_as_setting(name), [])
    found = [spelt[each] for each in ours if each in spelt]
    found = found or [each for each in ours if in_python and " " in each]
    return f" Use {' or '.join(found)}." if found else suggestion(name, known)


def _as_setting(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")
