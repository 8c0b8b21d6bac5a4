"""Rendering a policy's episodes, in the environment's own window or to a GIF file."""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from paceline.envs import Adapter, EnvFactory
from paceline.envs.steps import Steps
from paceline.errors import InputError, import_extra, logger
from paceline.provenance import output_file
from paceline.spaces import Array

MOST_FRAMES = 10_000
_USUAL_FPS = 30
_SHORTEST_FRAME_MS = 20  # Browsers play anything shorter as 100 ms.
_LAST_FRAME_MS = 1000
_DISPLAYS = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")


def on_screen(env_factory: EnvFactory) -> EnvFactory:
    """Return a factory whose environments render each step in a window, or as text if they have none."""
    headless = sys.platform == "linux" and not any(map(os.environ.get, _DISPLAYS))
    offered, drawing = _rendering(env_factory, ("ansi", "human") if headless else ("human", "ansi"))
    if drawing.mode == "ansi":
        return dataclasses.replace(drawing, on_frame=lambda frame: print(frame, file=sys.stderr))
    if headless and "rgb_array" in offered:  # Without pixels, "human" prints and needs no window.
        raise InputError("There is no display to open a window on. Record a GIF with --video instead.")
    return drawing


def record(
    env_factory: EnvFactory, path: Path, play: Callable[[EnvFactory], object], overwrite: bool = False
) -> int:
    """Call `play` with a rendering factory, write its episode as a GIF, and return the number of frames."""
    if path.suffix.lower() != ".gif":
        raise InputError(f"A video's name must end in .gif, not {path.name!r}.")
    import_extra("PIL.Image", "report", "Recording a video")
    _, drawing = _rendering(env_factory, ("rgb_array",))
    with output_file(path, overwrite) as file:
        gif = _Gif(file, drawing.fps)
        try:
            play(dataclasses.replace(drawing, on_reset=gif.restart, on_frame=gif.add))
        except _GifFullError:
            logger.warning(f"The video ends after {MOST_FRAMES:,} frames.")
        gif.finish()
    return gif.frames


@dataclass(frozen=True)
class _RenderingFactory(EnvFactory):
    """Opens one environment in a render mode, and passes its frame to `on_frame` after every step."""

    mode: str = ""
    fps: float = _USUAL_FPS
    on_reset: Callable[[], None] = lambda: None
    on_frame: Callable[[Any], None] | None = None
    _made: list[Any] = dataclasses.field(default_factory=list)

    def make(self, index: int = 0, count: int = 1, seed: int = 0) -> Any:
        env = super().make(index, 1, seed)
        if "render_mode" not in self.arguments:  # Most environments look at it only when they draw.
            getattr(env, "unwrapped", env).render_mode = self.mode
        self._made.append(env)
        return env

    def open(self, envs: range, seed: int) -> Adapter:
        self._made.clear()
        adapter = super().open(envs[:1], seed)
        env = self._made[-1]
        reset, receive = adapter.reset, adapter.receive

        def reset_and_notify(envs: Array, seeds: Array, options: dict[str, Any] | None) -> None:
            if 0 in envs:
                self.on_reset()
            reset(envs, seeds, options)

        def receive_and_draw() -> Steps:
            steps = receive()
            if self.on_frame and 0 in steps.env[: steps.count]:
                self.on_frame(_frame_of(env))
            return steps

        vars(adapter).update(reset=reset_and_notify, receive=receive_and_draw)
        return adapter


def _rendering(env_factory: EnvFactory, wanted: Sequence[str]) -> tuple[list[str], _RenderingFactory]:
    """Return the environment's render modes, and a factory for the first `wanted` mode that it has."""
    if env_factory.is_godot:
        raise InputError(
            "A Godot game draws only in its own window. To watch an exported one, add --env-arg "
            "show_window=true in place of --video or --render."
        )
    with closing(env_factory.make()) as env:
        metadata = getattr(env, "metadata", None) or {}
        offered = list(metadata.get("render_modes") or ())
        draws = callable(getattr(env, "render", None))
    mode = next((name for name in wanted if name in offered), None)
    if mode is None or not draws:
        raise InputError(
            f"The environment cannot render as {' or '.join(wanted)}. It needs a render() method and that "
            f'mode in metadata["render_modes"], which holds {offered}.'
        )
    arguments = {**env_factory.arguments, "render_mode": mode}
    try:
        dataclasses.replace(env_factory, arguments=arguments).make().close()
    except InputError:  # The factory has no such argument.
        del arguments["render_mode"]
    fps = metadata.get("render_fps") or _USUAL_FPS
    # Compiled steps do not update the Python object, which is what draws.
    uncompiled = dataclasses.replace(env_factory, arguments=arguments, compile_env=False)
    return offered, _RenderingFactory(**vars(uncompiled), mode=mode, fps=fps)


def _frame_of(env: Any) -> Any:
    try:
        frame = env.render()
    except Exception as error:
        hint = " Without a display, set MUJOCO_GL to egl or osmesa." if "mujoco" in sys.modules else ""
        raise InputError(f"The environment could not render: {error!r}.{hint}") from error
    if frame is None:
        raise InputError("render() returned None. Let the factory take render_mode and pass it on.")
    batch = hasattr(env, "num_envs") and (isinstance(frame, list | tuple) or np.ndim(frame) == 4)
    return frame[0] if batch else frame


class _GifFullError(Exception):
    pass


class _Gif:
    """Writes a GIF frame by frame. Pillow's `save` would hold all frames in memory."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file = file
        self._step_ms = 1000 / fps
        self.restart()

    def restart(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.frames = self._steps = self._written_ms = 0
        self._shown: Any = None
        self._next: Any = None

    def add(self, frame: Any) -> None:
        """Take a frame, and write the one before it unless that would be too brief to show."""
        due_ms = 10 * round(self._steps * self._step_ms / 10) - self._written_ms
        if due_ms >= _SHORTEST_FRAME_MS:
            self._write(due_ms)
        self._next = _picture(frame)
        self._steps += 1
        if self.frames + 1 >= MOST_FRAMES:
            raise _GifFullError

    def finish(self) -> None:
        self._write(max(_LAST_FRAME_MS, round(self._step_ms)))
        self._file.write(b";")

    def _write(self, duration_ms: int) -> None:
        from PIL import GifImagePlugin, Image, ImageChops

        picture = self._next
        box = (0, 0, *picture.size)
        if self._shown is None:
            self._file.writelines(GifImagePlugin.getheader(picture.quantize(2), info={"loop": 0})[0])
        else:  # Only what has changed is stored.
            picture = picture.resize(self._shown.size)
            box = ImageChops.difference(picture, self._shown).getbbox() or (0, 0, 1, 1)
        patch = picture.crop(box).quantize(method=Image.Quantize.MAXCOVERAGE)
        self._file.writelines(
            GifImagePlugin.getdata(
                patch, (box[0], box[1]), duration=duration_ms, disposal=1, include_color_table=True
            )
        )
        self._shown = picture
        self.frames += 1
        self._written_ms += duration_ms


def _picture(frame: Any) -> Any:
    from PIL import Image

    pixels = np.asarray(frame)
    if pixels.dtype.kind not in "biuf" or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"render() must return pixels [height, width, 3], not {frame!r:.60}.")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255
    pixels = np.broadcast_to(np.atleast_3d(pixels)[..., :3], (*pixels.shape[:2], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
