import re
from pathlib import Path
from typing import get_args

from feedline.broker.online.kept import Change, Head, Part
from feedline.protocol import calls


def test_the_page_gives_each_call_and_record_its_fields_in_order():
    page = (Path(__file__).parents[2] / "docs" / "online-protocol.md").read_text()
    rows = re.findall(r"^\| `([A-Z][a-z]\w+)` \| (?:`(.*?)` )?\|", page, re.MULTILINE)
    listed = {name: [field.split(" = ")[0] for field in fields.split(", ") if field] for name, fields in rows}
    kinds = get_args(calls.Opening | calls.Write | calls.Read | calls.Withdraw | calls.Answer | Head | Part | Change)

    assert listed == {kind.__name__: list(kind.__struct_fields__) for kind in kinds}
