"""Files and media in a conversation with a model that reads only text."""

import base64
import zlib
from pathlib import Path

import psutil
import pytest

from tests.workers.text.planning import REAL, Rig, calling, result, talk
from workers import media
from workers.runtime.allowance import Abandoned
from workers.runtime.errors import WorkerError
from workers.text.chat import pdf
from workers.text.chat.request import read_chat


@pytest.fixture
def rig(tmp_path):
    rig = Rig(REAL["qwen3"], tmp_path)
    media.scratch_folder(rig.spec).mkdir()
    return rig


def document(*pages):
    """A PDF with one page for each text, or for each stream that is compressed already."""
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>".encode(),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for at, page in enumerate(pages):
        if isinstance(page, str):
            page = zlib.compress(f"BT /F 12 Tf 50 700 Td ({page}) Tj ET".encode("cp1252"))
        resources = "/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R{resources}/Contents {5 + 2 * at} 0 R>>".encode())
        objects.append(b"<</Length %d/Filter/FlateDecode>>\nstream\n%b\nendstream" % (len(page), page))
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF\n"


def file(data, prefix="data:application/pdf;base64,", name="report.pdf"):
    return {"type": "file", "file": {"filename": name, "file_data": prefix + base64.b64encode(data).decode()}}


def sending(part):
    return {"role": "user", "content": [part]}


PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
UNREADABLE = {
    "image": (PNG, "images, audio or video"),
    "audio": ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "images, audio or video"),
    "video": ({"type": "video_url", "video_url": {"url": "/nowhere.mp4"}}, "images, audio or video"),
    "unknown part": ({"type": "hologram"}, "hologram"),
    "file id": ({"type": "file", "file": {"file_id": "file-1"}}, "without `file_data`"),
    "not base64": ({"type": "file", "file": {"file_data": "data:application/pdf;base64,%%%"}}, "must be base64"),
    "archive": (file(b"PK\3\4\0\0", "data:application/zip;base64,"), "this kind of file"),
    "damaged PDF": (file(b"%PDF-1.4\nnothing more"), "The PDF is damaged"),
    "scanned PDF": (file(document("")), "The PDF has no text"),
    "long PDF": (file(document(*["a"] * (pdf.MAX_PAGES + 1))), "The PDF has over 2,000 pages"),
}


@pytest.mark.parametrize(("part", "reason"), UNREADABLE.values(), ids=UNREADABLE)
def test_what_the_model_cannot_read_is_refused_only_in_the_users_newest_message(rig, part, reason):
    for later in [], talk("system:A reminder."):
        with pytest.raises(WorkerError, match=reason):
            rig.text([sending(part), *later])
    in_result = talk("user:Fetch it.", calling("c"), result("c", [{"type": "text", "text": "Here:"}, part]))
    for messages in talk(sending(part), "assistant:Hm.", "user:Go on."), talk(sending(part), "user:Go on."), in_result:
        assert rig.text(messages).count("was left out: ") == 1


def test_the_model_is_told_what_was_left_out_of_a_tools_result(rig):
    text = rig.text(talk("user:Look.", calling("c"), result("c", [{"type": "text", "text": "Here:"}, PNG])))
    assert "<tool_response>\nHere:\n[The image was left out: you can't read it here.]\n</tool_response>" in text


@pytest.mark.parametrize("prefix", ["data:application/pdf;base64,", "data:application/octet-stream;base64,", ""])
def test_a_pdfs_text_stands_in_its_place_page_by_page(rig, prefix):
    part = file(document("Revenue rose 3.10%", "", "Café costs fell"), prefix)
    pages = "[Page 1]\nRevenue rose 3.10%\n\n[Page 2]\n[It has no text.]\n\n[Page 3]\nCafé costs fell"
    for messages in [sending(part)], talk("user:Fetch it.", calling("c"), result("c", [part])):
        assert f'<file name="report.pdf">\n{pages}\n</file>' in rig.text(messages)


def test_a_pdf_is_read_once_for_each_key(rig, monkeypatch):
    readings, text_of = [], pdf.text_of
    monkeypatch.setattr(pdf, "text_of", lambda *arguments: readings.append(1) or text_of(*arguments))
    counts = []
    for key in "ann", "ann", "bob":
        assert "Hello" in rig.text([sending(file(document("Hello")))], key=key)
        counts.append(len(readings))
    assert counts == [1, 1, 2]


def unpacking_to(megabytes):
    packer = zlib.compressobj(1)
    return document(b"".join(packer.compress(b" " * 2**20) for _ in range(megabytes)) + packer.flush())


def test_a_pdf_that_unpacks_to_too_much_is_refused_and_its_reader_is_gone(rig):
    others = psutil.Process().children()
    with pytest.raises(WorkerError, match="The PDF takes over 128 MiB to read"):
        rig.text([sending(file(unpacking_to(400)))])
    assert psutil.Process().children() == others


def test_reading_a_pdf_stops_when_the_client_leaves(rig):
    others = psutil.Process().children()
    request = read_chat({"messages": [sending(file(document("Hello")))]})
    with pytest.raises(Abandoned):
        rig.planner.chat(request, "", lambda: psutil.Process().children() != others)
    assert psutil.Process().children() == others


@pytest.mark.parametrize(
    ("encoding", "prefix"),
    [
        ("utf-8", "data:text/csv;base64,"),
        ("utf-8-sig", "data:text/csv;base64,"),
        ("utf-16", ""),
        ("cp1252", "data:text/plain;charset=windows-1252;base64,"),
    ],
)
def test_a_text_file_reads_the_same_however_it_was_saved(rig, encoding, prefix):
    part = file("name,price\ncafé,3.10 €".encode(encoding), prefix, "menu.csv")
    assert '<file name="menu.csv">\nname,price\ncafé,3.10 €\n</file>' in rig.text([sending(part)])


def test_a_file_is_never_read_from_the_servers_disk(rig):
    path = Path(rig.spec.path, "private.txt")
    path.write_text("The password")
    for source in str(path), path.as_uri():
        part = {"type": "file", "file": {"file_data": source}}
        assert "password" not in rig.text(talk(sending(part), "assistant:Hm.", "user:Go on."))


def test_a_history_with_more_attachments_than_one_message_may_have_goes_on(rig):
    assert rig.text(talk(*[sending(PNG), "assistant:Hm."] * 300, "user:Go on.")).count("was left out") == 300
    with pytest.raises(WorkerError, match="at most 256"):
        rig.text([{"role": "user", "content": [PNG] * 257}])


def test_the_forms_that_providers_put_into_a_history_are_taken(rig):
    thoughts = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "AAAA"}]
    custom = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "kept3"}}
    messages = talk(
        "user:Hi",
        {"role": "assistant", "content": None, "refusal": "kept1", "audio": {"id": "a"}, "annotations": []},
        "user:Please",
        {"role": "assistant", "content": [*thoughts, {"type": "refusal", "refusal": "kept2"}], "tool_calls": [custom]},
        result("c", "kept4"),
        {"role": "assistant", "function_call": {"name": "old", "arguments": '{"a": "kept5"}'}, "tool_calls": None},
        {"role": "function", "name": "old", "content": "kept6"},
    )
    text = rig.text(messages)
    assert [text.index(f"kept{at}") for at in range(1, 7)] == sorted(text.index(f"kept{at}") for at in range(1, 7))
