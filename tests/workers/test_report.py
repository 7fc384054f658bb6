import csv
import json
from html.parser import HTMLParser

from command import Command

HOSTILE = '=1+1 <script>alert("x")</script> & <img src=x>'


def result(shape, winner, candidates, device="a device"):
    """Each candidate is (provider, status, seconds)."""
    return {
        "op": "gemm",
        "shape": shape,
        "problem": shape,
        "restriction": "",
        "device": device,
        "parallelism": 1,
        "providers": ["own 1"],
        "tuned_at": 1,
        "complete": True,
        "winner": f"{winner}/k",
        "candidates": [
            {"provider": provider, "version": "1", "kernel": "k", "status": status}
            | {"seconds": seconds, "reason": None if seconds else HOSTILE}
            for provider, status, seconds in candidates
        ],
    }


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}

    def handle_data(self, data):
        self.texts.append(data)


class Report(Command):
    def fill(self):
        results = [
            result("often", "blas", [("bad", "wrong", None), ("own", "ok", 4), ("blas", "ok", 1)]),
            result("once", "own", [("own", "ok", 10), ("blas", "unverified", 9.9)]),
            result(HOSTILE, HOSTILE, [(HOSTILE, "ok", 2)], device=HOSTILE),
        ]
        recorded = [
            results[0]
            | {"tensors": "", "parameters": "", "process": name, "calls": 5, "seen_at": 1}
            for name in "ab"
        ]
        store = {"format": "narrowcast-store", "version": 1, "results": results}
        self.output("store", "import", self.write("in", json.dumps(store | {"recorded": recorded})))

    def test_the_gain_is_weighted_by_calls_and_kept_to_one_device(self):
        self.fill()
        hostile, usual = self.json("report", "--out", "page.html")["devices"]
        assert (usual["default_seconds"], usual["tuned_seconds"], usual["gain"]) == (50, 20, 2.5)
        assert (usual["winners"], hostile["gain"]) == ({"blas": 1, "own": 1}, 1)
        texts = Page((self.folder / "page.html").read_text()).texts
        assert {"2.50\N{MULTIPLICATION SIGN}", "4.00 s", "80.0%", "bad/k", "wrong"} <= set(texts)

    def test_text_stays_text(self):
        self.fill()
        self.output("report")
        page = Page((self.folder / "narrowcast-report.html").read_text())
        assert not page.tags & {"script", "img", "src", "href"}
        assert {HOSTILE, f"often: {HOSTILE}"} <= set(page.texts)
        self.output("report", "--out", "table.csv")
        rows = list(csv.DictReader((self.folder / "table.csv").read_text().splitlines()))
        assert (rows[0]["device"], rows[0]["winner"]) == (f"'{HOSTILE}", f"'{HOSTILE}/k")
        assert [(row["calls"], float(row["gain"])) for row in rows[1:]] == [("10", 4), ("1", 1)]

    def test_the_calls_of_a_tuned_file_count_once(self):
        self.write("sizes.csv", "M,N,K,calls\n8,8,8,70\n7,8,8,7\n")
        for _ in range(2):
            self.output("tune", "sizes.csv", "--threads", 1)
        self.output("report", "--out", "table.csv")
        [row] = csv.DictReader((self.folder / "table.csv").read_text().splitlines())
        assert (row["shape"], row["calls"]) == ("8x8x8", "77")
        assert self.json("store", "list", "--recorded") == []
        self.refused("tune", "store.sqlite", saying=["no recorded problem"])

    def test_an_empty_store_and_bad_places(self):
        assert self.json("report")["devices"] == []
        assert "no results yet" in (self.folder / "narrowcast-report.html").read_text()
        self.fill()
        self.refused("report", "--out", "store.sqlite", saying=["which is a store"])
        self.refused("report", "--out", "absent/page.html", saying=["No such file"])
        assert len(self.json("store", "list")) == 3
