"""Encoding raw RGB frames as clips, and joining clips into one file without encoding them again."""

import contextlib
import io
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path


def encode_mp4(frames: Iterable[bytes], size: tuple[int, int], fps: float) -> bytes:
    """One H.264 clip. `size` is the width and height."""
    from imageio_ffmpeg import write_frames

    # Players want yuv420p, which wants even sides. B-frames would stall where clips join.
    output = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-bf", "0"]
    options = {"codec": "libx264", "quality": None, "macro_block_size": 1, "output_params": output}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        with contextlib.closing(write_frames(str(path), size, fps=fps, **options)) as writer:
            writer.send(None)
            for frame in frames:
                writer.send(frame)
        if b"moov" not in (clip := path.read_bytes()):  # The writer ignores ffmpeg's exit status.
            raise OSError(f"ffmpeg could not finish a clip in {tempfile.gettempdir()}")
        return clip


def join_mp4(clips: Sequence[bytes], path: Path) -> None:
    """Write the clips end to end, which imageio could do only by encoding them again."""
    from imageio_ffmpeg import get_ffmpeg_exe

    with tempfile.TemporaryDirectory() as folder:
        for index, clip in enumerate(clips):
            Path(folder, f"{index}.mp4").write_bytes(clip)
        listing = Path(folder, "clips.txt")
        listing.write_text("".join(f"file {index}.mp4\n" for index in range(len(clips))))
        command = [get_ffmpeg_exe(), "-nostdin", "-v", "error", "-f", "concat", "-i", listing]
        command += ["-c", "copy", path.absolute()]
        # In a session of its own, so that Ctrl-C is the run's to handle.
        done = subprocess.run(command, capture_output=True, start_new_session=True)
        if done.returncode:
            raise OSError(f"ffmpeg failed: {done.stderr.decode(errors='replace').strip()}")


def encode_gif(frames: Iterable[bytes], size: tuple[int, int], fps: float) -> bytes:
    """One clip that loops, by Pillow: imageio would need an extra, and all the frames at once."""
    from PIL import Image

    images, clip = (Image.frombytes("RGB", size, frame) for frame in frames), io.BytesIO()
    # A gif counts in hundredths of a second, and browsers slow down fewer than two.
    duration = 10 * max(2, round(100 / fps))
    next(images).save(clip, "GIF", save_all=True, append_images=images, loop=0, duration=duration)
    return clip.getvalue()


def join_gif(clips: Sequence[bytes], path: Path) -> None:
    """Write the clips end to end, moving each later one's palette to its first frame."""
    parts = [clips[0][:-1]]
    for clip in clips[1:]:
        depth = clip[10] & 7
        end = 13 + (6 << depth)
        start = clip.index(b"\x21\xf9", end)  # The frame's duration; its flags are 17 bytes on.
        flags = bytes([clip[start + 17] | 0x80 | depth])
        parts += [clip[start : start + 17], flags, clip[13:end], clip[start + 18 : -1]]
    path.write_bytes(b"".join([*parts, b";"]))
