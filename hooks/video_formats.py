"""Encoding raw RGB frames as clips, and joining clips into one file."""

from __future__ import annotations

import io
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore._base.checks import import_extra


class Mp4:
    """H.264, through the ffmpeg that imageio-ffmpeg ships."""

    @staticmethod
    def library() -> ModuleType:
        """The package that does the work, or an error that names its extra."""
        return import_extra("imageio_ffmpeg", "video")

    @classmethod
    def encode(cls, frames: Iterable[bytes], size: tuple[int, int], fps: float) -> bytes:
        """One clip. `size` is the width and height."""
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {fps} -i -"
        # Players want yuv420p, which wants even sides. B-frames would stall where clips join.
        output = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -bf 0 -pix_fmt yuv420p"
        with tempfile.TemporaryDirectory() as folder:
            clip = Path(folder, "clip.mp4")
            cls._ffmpeg([*source.split(), *output.split(), str(clip)], frames)
            return clip.read_bytes()

    @classmethod
    def join(cls, clips: Sequence[bytes], path: Path) -> None:
        """Write the clips end to end, without encoding them again."""
        with tempfile.TemporaryDirectory() as folder:
            for index, clip in enumerate(clips):
                Path(folder, f"{index}.mp4").write_bytes(clip)
            listing = Path(folder, "clips.txt")
            listing.write_text("".join(f"file {index}.mp4\n" for index in range(len(clips))))
            cls._ffmpeg(["-f", "concat", "-i", str(listing), "-c", "copy", str(path.absolute())])

    @classmethod
    def _ffmpeg(cls, arguments: list[str], frames: Iterable[bytes] = ()) -> None:
        command = [cls.library().get_ffmpeg_exe(), "-y", "-loglevel", "error", *arguments]
        with tempfile.TemporaryFile() as errors:
            # In a session of its own, so that Ctrl-C is the run's to handle.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stderr=errors, start_new_session=True
            )
            assert process.stdin is not None
            try:
                with process.stdin as pipe:
                    pipe.writelines(frames)
            except BrokenPipeError:
                pass  # Its exit status and message follow.
            finally:
                status = process.wait()
            if status:
                errors.seek(0)
                raise OSError(f"ffmpeg failed: {errors.read().decode(errors='replace').strip()}")


class Gif:
    """An animation that loops, through Pillow."""

    @staticmethod
    def library() -> ModuleType:
        """The package that does the work, or an error that names its extra."""
        return import_extra("PIL.Image", "video")

    @classmethod
    def encode(cls, frames: Iterable[bytes], size: tuple[int, int], fps: float) -> bytes:
        """One clip. `size` is the width and height."""
        images = (cls.library().frombytes("RGB", size, frame) for frame in frames)
        clip = io.BytesIO()
        # A gif counts in hundredths of a second, and browsers slow down fewer than two.
        cls._save(images, clip, duration=10 * max(2, round(100 / fps)))
        return clip.getvalue()

    @classmethod
    def join(cls, clips: Sequence[bytes], path: Path) -> None:
        """Write the clips end to end."""

        def images() -> Iterator[Any]:
            for clip in clips:
                with cls.library().open(io.BytesIO(clip), formats=["GIF"]) as animation:
                    for index in range(animation.n_frames):
                        animation.seek(index)
                        yield animation.convert("RGB")

        cls._save(images(), path)

    @staticmethod
    def _save(images: Iterator[Any], target: Any, **options: Any) -> None:
        next(images).save(target, "GIF", save_all=True, append_images=images, loop=0, **options)
