"""What the chat layer borrows from mlx-lm and mlx-vlm: templates written in code, and the places of media.

Both libraries import MLX, so each is imported only for a model that needs it. Little of this is documented, so a
test uses each name.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

VIDEO_FRAMES = 16

Render = Callable[..., str]


def coded_template(name: str) -> Render:
    render: Render = import_module(f"mlx_lm.chat_templates.{name}").apply_chat_template
    return render


def render_with_media(processor: Any, config: Mapping[str, Any], messages: list[Any], /, **variables: Any) -> str:
    """mlx-vlm knows how each model wants the placeholders of its media.

    It leaves an image where it stands, but would move all audio to the user's last message and repeat each video in
    every message. So a message that has either is formatted by itself.
    """
    utils, config = import_module("mlx_vlm.prompt_utils"), dict(config)
    # It would sort the tools' keys, and show the model its parameters in another order than a grammar demands them.
    vars(utils)["_sort_tool_schema_keys"] = lambda tools: tools

    def parts(message: dict[str, Any], *types: str) -> list[dict[str, Any]]:
        return [] if isinstance(message["content"], str) else [p for p in message["content"] if p["type"] in types]

    def formatted(some: list[Any], /, **options: Any) -> Any:
        images = sum(len(parts(message, "image")) for message in some)
        return utils.apply_chat_template(processor, config, some, num_images=images, **options)

    apart = [at for at, message in enumerate(messages) if parts(message, "audio", "video")]
    if not apart:
        prompt = formatted(messages, **variables)
        return str(prompt["content"] if isinstance(prompt, dict) else prompt)
    listed = formatted(messages, return_messages=True)
    for at in apart:
        message = messages[at]
        videos = [part["video"] for part in parts(message, "video")]
        counts = {"num_audios": len(parts(message, "audio")), "video": videos or None}
        (listed[at],) = formatted(
            [message | {"content": parts(message, "text", "image")}], return_messages=True, **counts
        )
    return str(utils.get_chat_template(processor, listed, **variables))


def video_frames(processor: Any, path: str) -> list[Any]:
    """Still images to stand for a video, or none if the model watches video itself."""
    resolve = import_module("mlx_vlm.generate.video").resolve_video_inputs
    return list(resolve(processor, [path], fps=2.0, max_frames=VIDEO_FRAMES).images)
