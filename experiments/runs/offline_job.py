"""What `rlcore fit` and `rlcore assess` do: train from a config, and give a verdict."""

import contextlib
import dataclasses
import inspect
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlcore import offline
from rlcore._base import checks, files, sources
from rlcore._base.checks import UsageError
from rlcore._persist import trust as trusted
from rlcore._persist.migrations import documents
from rlcore.core.policy import AgentLike, as_policy
from rlcore.envs import AbstractEnv
from rlcore.experiments.runs.config import require_signed
from rlcore.experiments.runs.recipe import prepare
from rlcore.hooks import Progress
from rlcore.loading import load
from rlcore.offline import Config, Dataset, Trainer, Verdict
from rlcore.offline.config import anchored, make_config, parse_json5, read_raw
from rlcore.offline.config_data import FUNCTION, model_file, with_rates
from rlcore.offline.evidence.simulation import model_steps
from rlcore.offline.loaders.base import UnknownEnvError
from rlcore.offline.trainer import OtherJobError
from rlcore.offline.verdicts.assessing import judged

Summaries = dict[Path, dict[str, Any]]
"""What `rlcore fit` wrote about each policy, by the policy's file."""
_FORMAT = "rlcore.fit"
_ENDING = ".summary.json"
_TWO_RESULTS = (
    "The estimates above are those of eval.ope, where FQE values an episode with no time limit.\n"
    "Decide by the verdict below. Its FQE column checks its model, over the logged episodes' steps."
)


def override(word: str) -> tuple[str, Any]:
    """Parse KEY=VALUE into a config key and its value."""
    key, equals, text = word.strip().partition("=")
    if not equals:
        raise UsageError(f"Give an override as KEY=VALUE, such as train.seed=1; got {word!r}.")
    if key.endswith(("model_dir", "data_file_path")) and not text.startswith(("[", '"')):
        return key, text
    try:
        return key, parse_json5(text, key)
    except UsageError:
        raise
    except ValueError:  # A shell takes the quotes off strings, those in a list too.
        if text.startswith("[") and text.endswith("]"):
            return key, [item.strip() for item in text[1:-1].split(",")]
        return key, {"True": True, "False": False, "None": None}.get(text, text)


@dataclasses.dataclass(frozen=True)
class Job:
    """A config file and its overrides. Relative paths in the overrides count from `folder`."""

    file: Path
    overrides: Mapping[str, Any]
    folder: Path = dataclasses.field(default_factory=Path.cwd)

    def config(self) -> Config:
        for module in filter(None, map(sources.module_of, self.named_code())):
            sources.make_importable(module)
        whole = {key: anchored(key, value, self.folder) for key, value in self.overrides.items()}
        return make_config(whole, self.file)

    def named_code(self) -> list[str]:
        """List the files and modules that the job would run, with whole paths. This runs none."""
        in_file = _code_in(read_raw(self.file), self.file.absolute().parent)
        return sorted({*in_file, *_code_in(self.overrides, self.folder)})

    def signature(self) -> str | None:
        """Sign the code that the job names, if there is any."""
        return trusted.sign(_signed_content(code)) if (code := self.named_code()) else None

    def to_json(self, home: Path) -> dict[str, Any]:
        """Describe the job with paths relative to `home`, so that a project's folder may move."""
        paths = {"file": self.file, "folder": self.folder}
        near = {key: os.path.relpath(path.resolve(), home.resolve()) for key, path in paths.items()}
        return near | {"overrides": json.loads(json.dumps(self.overrides, default=str))}


def _code_in(value: object, folder: Path, key: str = "") -> Iterator[str]:
    """Find the code in a config's values, whether its keys are dotted or nested."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _code_in(inner, folder, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _code_in(item, folder, key)
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        if key.startswith("imports") or FUNCTION.fullmatch(text):
            yield os.path.join(os.path.realpath(folder), os.path.expanduser(text))
        elif key.endswith("env_name") and ":" in text:
            yield text


def _signed_content(code: list[str]) -> bytes:
    return json.dumps(["fit", code]).encode()


def _require_trusted(job: Job, policy: Path, summary: Mapping[str, Any], trust: bool) -> None:
    """Refuse a job from a policy's summary if it names code that this account has not signed.

    With `trust`, sign it instead.
    """
    if not (code := job.named_code()):
        return
    content, signature = _signed_content(code), summary.get("signature")
    named = f"{', '.join(code)}, named by {job.file}"
    require_signed(policy.parent, named, content, signature, trust)
    if trust and not trusted.is_signed(content, signature):
        with contextlib.suppress(OSError):  # A read-only folder is trusted for this command alone.
            sign_summary(policy, summary, job)


def sign_summary(policy: Path, summary: Mapping[str, Any], job: Job) -> None:
    """Write a policy's summary again, signed for the code that `job` names."""
    files.write_json(policy.with_suffix(_ENDING), {**summary, "signature": job.signature()})


def summaries_in(folder: Path) -> Summaries:
    """Read the summaries of `rlcore fit` in a folder, keyed by each one's policy file."""
    found = {}
    for path in sorted(folder.glob(f"*{_ENDING}")):
        content = files.read_json(path)
        if isinstance(content, dict) and content.get("format") == _FORMAT:
            policy = path.with_name(f"{path.name.removesuffix(_ENDING)}.safetensors")
            found[policy] = documents.upgraded(path, content)
    return found


def job_in(summary: Mapping[str, Any], home: Path) -> Job | None:
    """The job that a summary in `home` names, if any. Its config has not been run yet."""
    if summary.get("job") is None:
        return None
    with checks.reading(f"A summary in {home}"):
        file, folder = ((home / summary["job"][key]).resolve() for key in ("file", "folder"))
        return Job(file, dict(summary["job"]["overrides"]), folder)


def usual_gamma(config: Config) -> float | None:
    """The discount that a config's algorithms are all judged by: `eval.gamma`, or their highest."""
    if config.eval.gamma is not None:
        return config.eval.gamma
    own = (getattr(config.model, name).hyper_params.get("gamma") for name in offline.agent_names())
    return max((gamma for gamma in own if gamma is not None), default=None)


def _gamma(trainer: Trainer, policy: Path) -> float:
    """Choose the discount, the same for all policies of a folder so that they can be compared."""
    config, earlier = trainer.config, list[object]()
    with contextlib.suppress(UsageError, OSError):
        others = (s for path, s in summaries_in(policy.parent).items() if path != policy)
        earlier = [s[key].get("gamma") for s in others for key in ("verdict", "fqe") if key in s]
    choices = [config.eval.gamma, *earlier, usual_gamma(config), trainer.agent.settings.gamma]
    return next(float(gamma) for gamma in choices if isinstance(gamma, int | float))


def _users_policy(reference: object) -> AgentLike:
    """Load a user's policy. A class, or a function of no arguments, is called to make it."""
    # In a config it must be a file, since a signature covers no module that is named there.
    if isinstance(reference, str) and not FUNCTION.fullmatch(reference):
        raise UsageError(f'Name a policy of your own as "my_file.py:name", not {reference!r}.')
    made: Any = sources.find(reference) if isinstance(reference, str) else reference
    if callable(made):
        needed = [p for p in inspect.signature(made).parameters.values() if p.default is p.empty]
        needed = [p for p in needed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if isinstance(made, type) and needed:
            raise UsageError(
                f"{made.__name__} needs arguments. Name an instance of it, made in its file."
            )
        made = made() if isinstance(made, type) or not inspect.signature(made).parameters else made
    return as_policy(made)


def verdict_on(
    policies: Mapping[str, Any], data: Dataset, config: Config, gamma: float | None, steps: int = 0
) -> Verdict:
    """Call `assess` with the config's seed and its settings for the estimators."""
    fqe = with_rates(config.eval.fqe)
    fqe = {key: value for key, value in fqe.items() if key not in ("gamma", "start_states")}
    fqe = fqe | {"steps": steps} if steps else fqe
    # A short job, such as a first try, gets an equally short assessment.
    steps = steps or config.model.dynamics.steps or 0
    steps = steps or min(config.train.total_train_steps, model_steps(data))
    return judged(policies, data, gamma, fqe.pop("seed", config.train.seed), steps, fqe)


def perform(job: Job, threads: int, estimates: bool = True) -> dict[str, Any] | None:
    """Do the job, printing as it goes, and return the policy's summary; None if it trains none.

    Args:
        estimates: Whether to run the estimators in `eval.ope` as well as the verdict.
    """
    config, signature = job.config(), job.signature()
    prepare(config.train.seed, threads)
    print(data := offline.Data(config).data)
    agent, name = offline.make_agent(config, data=data), config.model.model_name
    policy, summary = model_file(config, name), documents.stamp(_FORMAT)
    if name in config.eval.policies:
        raise UsageError(f"eval.policies.{name} has the algorithm's name. Give it another.")
    policies = {name: agent} | {k: _users_policy(v) for k, v in config.eval.policies.items()}
    with _simulator(config) or contextlib.nullcontext() as env:
        evaluator = None if env is None else offline.bm_eval(agent, env, config)
        trainer = offline.Trainer(agent, data, config, evaluator=evaluator, progress=True)
        gamma = config.eval.fqe.get("gamma", _gamma(trainer, policy))
        estimators = _estimators(trainer, gamma) if "agent" in trainer.schedule else {}
        try:
            trainer.train()
        except OtherJobError as error:
            raise UsageError(f"{error}{_other_overrides(job, policy)}") from None
        if "d" in trainer.schedule:
            print(f"\n{trainer.env.errors()}\n")
        if "agent" not in trainer.schedule:
            print(f'Saved in {config.train.model_dir}. With no "agent" phase, there is no policy.')
            return None
        lines = [f"Policy saved in {policy}"]
        if evaluator is not None:
            summary["simulator"] = dataclasses.asdict(score := evaluator.eval())
            logged = f"; logged behaviour {data.episode_returns().mean():.4g}" * data.has_episodes
            lines.append(f"Simulator: {score}{logged}")
    lines = _estimated(estimators if estimates else {}, summary, lines)
    summary |= {"job": job.to_json(policy.parent), "signature": signature}
    files.write_json(path := policy.with_suffix(_ENDING), summary)
    print("\n".join(["", *lines]), flush=True)
    if estimators:
        print("\nweighing the policy against the log", flush=True)
        if estimates:
            print(_TWO_RESULTS, flush=True)
        verdict = verdict_on(policies, data, config, gamma)
        each = {name: dataclasses.asdict(estimate) for name, estimate in verdict.items()}
        summary["verdict"] = {"gamma": verdict.gamma, "best": verdict.best, "policies": each}
        files.write_json(path, summary)
        verdict.write_html(page := policy.with_suffix(".verdict.html"))
        print(f"Page: {page}\n\n{verdict}")
    return summary


def _other_overrides(job: Job, policy: Path) -> str:
    """Name the keys that the job of the policy in this folder overrode otherwise, if any."""
    earlier = job_in(summaries_in(policy.parent).get(policy, {}), policy.parent)
    if earlier is None:
        return ""
    now, then = job.to_json(policy.parent)["overrides"], earlier.overrides
    keys = [key for key in {**now, **then} if now.get(key) != then.get(key)]
    return f" The two commands set these keys differently: {', '.join(keys)}." * bool(keys)


def _simulator(config: Config) -> AbstractEnv | None:
    """The env, if the config names one or the data names one that can be made."""
    try:
        return offline.benchmark_env(config)
    except UnknownEnvError:
        return None
    except checks.MistakeError as error:
        if config.env.external.env_name is not None:
            raise
        print(f"Going on without a simulator. {error}")
        return None


def _estimators(trainer: Trainer, gamma: float) -> dict[str, Any]:
    """Build the estimators before training, so that a wrong setting is refused at once."""
    config, has_model = trainer.config, "d" in trainer.schedule
    names = ["fqe", *["mb_ope"] * has_model] if config.eval.ope is None else config.eval.ope
    if "mb_ope" in names and not has_model:
        raise UsageError('eval.ope has "mb_ope", which needs "d" in the train_schedule. Add it.')
    found = {}
    for name in names:
        parts: dict[str, Any] = {"agent": trainer.agent, "data": trainer.train_data}
        parts["gamma"] = getattr(config.eval, name).get("gamma", gamma)
        env = trainer.env if name == "mb_ope" else None
        found[str(name)] = offline.make_ope(name, True, env=env, config=config, **parts)
    return found


def _estimated(estimators: dict[str, Any], summary: dict[str, Any], lines: list[str]) -> list[str]:
    """Run each estimator, store its result in `summary`, and add it to the lines to print."""
    cautions = set()
    for name, estimator in estimators.items():
        print(f"estimating the policy's value by {name}", flush=True)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            estimate = estimator.eval(hook=Progress()) if name == "fqe" else estimator.eval()
        cautions |= {f"Warning: {warning.message}" for warning in caught}
        summary[name] = dataclasses.asdict(estimate) | {"gamma": estimator.gamma}
        label = "FQE" if name == "fqe" else f"Learned model, {estimator.horizon:,} steps"
        lines = [*lines, f"{label}, gamma {estimator.gamma:g}: {estimate}"]
    return [*sorted(cautions), *lines]


def policies_in(source: Path) -> Summaries:
    """Find each policy's file, with its summary from `rlcore fit` if it has one."""
    if source.is_file():
        return {source: summaries_in(source.parent).get(source, {})}
    if not source.is_dir():
        raise UsageError(f"There is no folder {source}. Name the model_dir of `rlcore fit`.")
    found: Summaries = {}
    for home in sorted({file.parent for file in source.rglob(f"*{_ENDING}")}):
        found |= {file: summary for file, summary in summaries_in(home).items() if file.exists()}
    for file in sorted(source.glob("*.safetensors")):  # A Trainer writes notes, but no summaries.
        if file.with_suffix(".json").exists() and file.stem not in ("dynamics", "behaviour", "q"):
            found.setdefault(file, {})
    if not found:
        raise UsageError(f"There is no policy in {source}. `rlcore fit CONFIG` makes one.")
    return found


def config_for(found: Summaries, given: Path | None, trust: bool) -> Config:
    """Load the config that names the log: the one given, or else that of the policies' own jobs."""
    named = {policy: job_in(found[policy], policy.parent) for policy in found}
    jobs = {policy: job for policy, job in named.items() if job is not None}
    first = next(iter(jobs), None)
    if given is not None:
        job = Job(given, _shared_overrides(list(jobs.values()), given))
        # The user has chosen the file, but the overrides come from the folder.
        if first is not None and any(_code_in(job.overrides, job.folder)):
            _require_trusted(job, first, found[first], trust)
        return job.config()
    if first is None or not jobs[first].file.is_file():
        why = f"{next(iter(found))} does not name its config"
        why = why if first is None else f"{jobs[first].file} is gone"
        raise UsageError(f"{why}. Say which one names the log, as in --config model_config.json5.")
    jobs = {policy: job for policy, job in jobs.items() if job.file.is_file()}
    for policy, job in jobs.items():
        _require_trusted(job, policy, found[policy], trust)
    # Every config is run, since each may register an agent of its own.
    config, *others = (job.config() for job in jobs.values())
    if any(_log_of(other) != _log_of(config) for other in others):
        raise UsageError(
            "These policies were fitted to different logs, or to one loaded in different ways. "
            "Assess them apart, each by its own folder. If they share their history and "
            "max_change, --config can name one log that judges them all."
        )
    return config


def _shared_overrides(jobs: list[Job], given: Path) -> dict[str, Any]:
    """Return the overrides that all jobs had, if `given` is their config or takes its place."""
    if not jobs or (jobs[0].file.exists() and jobs[0].file != given.resolve()):
        return {}
    overrides = jobs[0].overrides.items()
    return {k: v for k, v in overrides if all(job.overrides.get(k) == v for job in jobs)}


def _log_of(config: Config) -> tuple[object, object]:
    return config.data, config.env.external.data_file_path


def gamma_for(found: Summaries, config: Config) -> float | None:
    used = {s["verdict"].get("gamma") for s in found.values() if "verdict" in s}
    if config.eval.gamma is None and len(used) == 1:
        return used.pop()  # type: ignore[no-any-return]
    return usual_gamma(config) if len(used) < 2 else config.eval.gamma


def load_policies(
    fitted: list[Path], own: Sequence[str], config: Config, trust: bool
) -> dict[str, Any]:
    """Load the fitted policies, those of the config and the user's `own`, each under its name."""
    policies = dict(zip(_names(fitted), (load(file, trust=trust) for file in fitted), strict=True))
    given: dict[str, object] = dict(config.eval.policies)
    for word in own:
        name, _, reference = word.partition("=") if "=" in word else ("", "", word)
        found = sources.find(reference) if sources.module_of(reference) else reference
        given[name or reference.rpartition(":")[2]] = found
    for name in given.keys() & policies:
        raise UsageError(f"Two policies are named {name!r}. Write --policy NAME=FILE.py:NAME.")
    return policies | {name: _users_policy(reference) for name, reference in given.items()}


def _names(paths: list[Path]) -> list[str]:
    """Name the policies by their files, adding the folders where those names repeat."""
    if len({path.stem for path in paths}) == len(paths):
        return [path.stem for path in paths]
    whole = [path.absolute().with_suffix("") for path in paths]
    names = (path.relative_to(os.path.commonpath(whole)).as_posix() for path in whole)
    return [name.replace("/models/", "/") for name in names]
