"""What a release wrote must open, whole, in every later one. Never make these files again."""

import shutil
from pathlib import Path

HERE = Path(__file__).parent
BUNDLE, RECEIPT = HERE / "format-1.evalpack", HERE / "format-1-receipt.json"


def test_a_bundle_and_its_receipt(cli):
    assert cli("verify", BUNDLE, "--json")["ok"]
    (episode,) = cli("show", BUNDLE, "--json")["episodes"]
    assert (episode["id"], episode["outcome"], episode["steps"]) == ("refund#0", "pass", 3)
    kinds = [line["kind"] for line in cli("log", BUNDLE, "--json")]
    assert sorted(kinds) == ["file", "file", "http", "row", "row", "step", "step", "step"]
    assert "of order 1042" in cli("cat", BUNDLE, "/app/receipt.txt").stdout
    assert "3 of 3" in cli("show", BUNDLE, "--receipt", RECEIPT).stdout


def test_a_ledger(cli, new_home):
    (home := new_home().home).mkdir()
    shutil.copy(HERE / "format-1-ledger.db", home / "ledger.db")
    (run,) = cli("ls", "--json")["bundles"]
    assert run["bundle"] == cli("verify", BUNDLE, "--json")["bundle"]
    assert (run["tasks"], run["passed"], run["replays"], run["matches"]) == ("refund", 1, 3, 3)
