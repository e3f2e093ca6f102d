"""`RecordVideo`: episodes as mp4 or gif files."""

import contextlib
import zlib
from pathlib import Path

import numpy as np

from rlcore._base import checks, files
from rlcore._base.checks import UsageError
from rlcore._base.files import PathLike
from rlcore._persist.names import stored
from rlcore.core.context import active, is_replaying
from rlcore.core.hook import AbstractHook
from rlcore.core.policy import AbstractPolicy
from rlcore.envs.base import AbstractEnv, seat_of
from rlcore.envs.vector.base import VectorEnv
from rlcore.hooks.full_disk import Attempts
from rlcore.hooks.video_formats import encode_gif, encode_mp4, join_gif, join_mp4

_Episode = tuple[int, tuple[int, int], list[bytes]]
"""An episode's number, its width and height, and its compressed frames."""
_DEFAULT_FPS = 10.0
_OTHER_FORMATS = {".avi", ".mkv", ".mov", ".webm", ".webp", ".png", ".m4v", ".mpg", ".mpeg"}


@stored(
    rate="_rate",
    episodes="_episodes",
    size="_size",
    frames="_frames",
    clips="_clips",
    names="_names",
    waiting="_waiting",
)
class RecordVideo(AbstractHook):
    """Records what `env.render()` shows. On lanes, it films the first.

    Args:
        path: One ending in `.mp4` or `.gif` gets all recorded episodes when a run ends. Any
            other is a folder, which gets an mp4 for each. mp4 needs the "video" extra.
        every: Record the first episode, and every `every`th after it.
        fps: Frames a second. By default the env's own rate, or else 10.

    Attributes:
        files: The paths written so far.
    """

    batched = True
    _waits_for_episodes = True
    _unsaved = ("path", "every", "fps", "_attempts", "_joined")

    def __init__(self, path: PathLike, every: int = 1, fps: float | None = None) -> None:
        self.path = files.as_path("RecordVideo's path", path)
        if self.path.suffix.lower() in _OTHER_FORMATS:
            raise UsageError(f"RecordVideo writes .mp4, .gif or a folder, not {self.path.suffix}.")
        self.every = checks.count("every", every)
        self.fps = None if fps is None else checks.positive("fps", fps)
        self._rate = _DEFAULT_FPS
        self._episodes = 0
        self._size: tuple[int, int] | None = None
        self._frames: list[bytes] = []  # The episode being filmed, compressed.
        self._clips: list[bytes] = []  # The finished episodes of a single file, encoded.
        self._names: list[str] = []
        self._waiting: list[_Episode] = []  # Those that wait until the disk has room.
        self._joined = 0  # How many clips the single file holds.
        self._attempts = Attempts()

    @property
    def files(self) -> list[Path]:
        return [self.path if self._suffix else self.path / name for name in self._names]

    @property
    def _suffix(self) -> str | None:
        """The suffix of the single file that gets all episodes, or None for a folder."""
        return suffix if (suffix := self.path.suffix.lower()) in (".mp4", ".gif") else None

    def pre_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        checks.import_extra("PIL.Image" if self._suffix == ".gif" else "imageio_ffmpeg", "video")
        if not self._episodes:
            files.require_writable(self.path if self._suffix else self.path / "episode")
        if not self._clips and not self._waiting:
            self._rate = self.fps or _own_rate(env[0] if isinstance(env, VectorEnv) else env)

    def pre_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if seat_of(env)[0] == 0:
            self._finish_episode()
            self._episodes += 1
            if (self._episodes - 1) % self.every == 0:
                self._film(env)

    def post_act(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if self._frames and (env.active[0] if isinstance(env, VectorEnv) else seat_of(env)[0] == 0):
            self._film(env)

    def post_episode(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        if seat_of(env)[0] == 0:
            self._finish_episode()

    def post_experiment(self, agent: AbstractPolicy, env: AbstractEnv) -> None:
        self._finish_episode()
        self._attempts.succeeds(self._encode, self.path)
        # The whole file is rewritten each time, so after a nested run it is written only once it
        # has grown by a sixteenth.
        run = active.run
        if run is None or run.parent is None or len(self._clips) > self._joined * 17 // 16:
            self._join()
        else:
            run.outermost.on_exit(self._join)

    def _join(self) -> None:
        def write() -> None:
            with files.replacing(self.path) as scratch:
                (join_gif if self._suffix == ".gif" else join_mp4)(self._clips, scratch)

        if self._clips and (is_replaying() or self._attempts.succeeds(write, self.path)):
            self._names, self._joined = [self.path.name], len(self._clips)

    def _film(self, env: AbstractEnv) -> None:
        picture = env.render()
        frame = np.asarray(picture)
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
            what = f"a {frame.dtype} array of shape {frame.shape}" if frame.ndim else repr(picture)
            raise UsageError(
                f"RecordVideo needs render() to return a uint8 array of shape (height, width, 3), "
                f"but {env!r} gave {what[:80]}. Define render(), or make a Gymnasium env with no "
                'render_mode or with "rgb_array".'
            )
        size = frame.shape[1], frame.shape[0]
        if (self._frames or self._clips or (self._waiting and self._suffix)) and size != self._size:
            raise UsageError(f"{env!r} rendered {self._size} pixels, then {size}. Keep one size.")
        self._size = size
        self._frames.append(zlib.compress(frame[..., :3].tobytes(), 1))

    def _finish_episode(self) -> None:
        frames, self._frames = self._frames, []
        if frames and self._size is not None:
            self._waiting.append((self._episodes, self._size, frames))
            self._attempts.succeeds(self._encode, self.path)

    def _encode(self) -> None:
        encode = encode_gif if self._suffix == ".gif" else encode_mp4
        while self._waiting:
            number, size, frames = self._waiting[0]
            clip = encode(map(zlib.decompress, frames), size, self._rate)
            if self._suffix:
                self._clips.append(clip)
            else:
                files.write_bytes(self.path / (name := f"episode-{number:06}.mp4"), clip)
                self._names.append(name)
            del self._waiting[0]

    def __repr__(self) -> str:
        return f"RecordVideo({str(self.path)!r})"


def _own_rate(env: AbstractEnv) -> float:
    with contextlib.suppress(AttributeError):
        return float(env.get_attr("metadata").get("render_fps") or _DEFAULT_FPS)
    return _DEFAULT_FPS
