"""mlx-vlm's answers, completed to what the official clients' types require. There is one object for each answer."""

from typing import Any

from workers.errors import ApiError
from workers.text.fields import without_nulls
from workers.vlm.request import Prepared

# Events that OpenAI's API doesn't have, and that a strict client rejects.
_PRIVATE_EVENTS = ("response.prompt_progress", "response.generation_progress", "response.compaction")


class Shape:
    def __init__(self, request: Prepared) -> None:
        self._request = request

    def whole(self, answer: dict[str, Any]) -> dict[str, Any]:
        return answer

    def event(self, data: dict[str, Any]) -> dict[str, Any] | None:
        return data

    def _require_call(self, ended_without_call: bool) -> None:
        # mlx-vlm only tells the model to make a call.
        if self._request.must_call and ended_without_call:
            raise ApiError(
                "The model answered without the tool call that `tool_choice` demands. Try again, or use `auto`.",
                status=500,
                code="tool_choice_not_met",
            )


class ChatShape(Shape):
    _role_sent = False

    def whole(self, answer: dict[str, Any]) -> dict[str, Any]:
        choice = answer["choices"][0]
        self._require_call(choice["finish_reason"] == "stop")
        message = without_nulls(choice["message"])
        choice["message"] = {"content": None if "tool_calls" in message else "", **message}
        return answer

    def event(self, data: dict[str, Any]) -> dict[str, Any]:
        for choice in data["choices"]:
            self._require_call(choice["finish_reason"] == "stop")
            choice["delta"] = without_nulls(choice["delta"])
            if self._role_sent:  # clients join the strings of successive deltas, the role included
                del choice["delta"]["role"]
            self._role_sent = True
        return data


class ResponsesShape(Shape):
    _sequence_number = -1

    def whole(self, answer: dict[str, Any]) -> dict[str, Any]:
        body = self._request.body
        answer |= {
            "tools": body.get("tools", []),
            "tool_choice": body.get("tool_choice", "auto"),
            "parallel_tool_calls": not self._request.one_call,
        }
        answer["usage"].setdefault("output_tokens_details", {"reasoning_tokens": 0})
        answer["usage"]["input_tokens_details"].setdefault("cache_write_tokens", 0)
        return answer

    def event(self, data: dict[str, Any]) -> dict[str, Any] | None:
        if data["type"].startswith(_PRIVATE_EVENTS):
            return None
        if "response" in data:
            self.whole(data["response"])
        if data["type"].startswith("response.output_text."):
            data.setdefault("logprobs", [])
        self._sequence_number += 1
        return data | {"sequence_number": self._sequence_number}


class MessagesShape(Shape):
    def whole(self, answer: dict[str, Any]) -> dict[str, Any]:
        self._require_call(answer["stop_reason"] == "end_turn")
        return answer

    def event(self, data: dict[str, Any]) -> dict[str, Any]:
        if data["type"] == "message_delta":
            self.whole(data["delta"])
        return data


SHAPES: dict[str, type[Shape]] = {
    "/v1/chat/completions": ChatShape,
    "/v1/responses": ResponsesShape,
    "/v1/messages": MessagesShape,
}
