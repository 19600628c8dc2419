"""Files that are past a limit, by name: what makes each, and what its refusal says."""

import gzip


def _aliases(merged=False):
    level = "l{0}: &l{0} {{<<: [{1}]}}" if merged else "l{0}: &l{0} [{1}]"
    lines = ["l0: &l0 {a: lol}", *(level.format(n + 1, ", ".join([f"*l{n}"] * 9)) for n in range(9))]
    return "\n".join(lines).encode()


FILES = {
    "aliases.yaml": (_aliases, "line 5 passes the limit of 20,000 values"),
    "merges.yaml": (lambda: _aliases(merged=True), "passes the limit of 20,000 values"),
    "looped.yaml": (lambda: b"model: &a [*a]", "line 1 passes the limit"),
    "chained.yaml": (
        lambda: "\n".join(["a0: &a0 1", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(99))]).encode(),
        "nested over 32 levels",
    ),
    "deep.yaml": (lambda: b"model: " + b"[" * 100_000, "line 1 is nested over 32 levels"),
    "digits.yaml": (lambda: b"config:\n  steps: " + b"9" * 5000, "line 2 has a number of over 100 digits"),
    "large.yaml": (lambda: b"#" * 1_000_001, "has over 1,000,000 bytes"),
    "value.yaml": (lambda: b"- " + b"x" * 100_000, "must map names to values"),
    "deep.jsonl": (lambda: b'{"prompt": "a"}\n{"a": ' + b"[" * 100_000, "line 2 is nested over 64 levels"),
    "nested.jsonl": (lambda: b'{"prompt": "a", "b": ' + b"[" * 99 + b"]" * 99 + b"}", "line 1 is nested over 64"),
    "digits.jsonl": (lambda: b'{"prompt": "a", "b": ' + b"9" * 5000 + b"}", "line 1 has a number of over 4,300 digits"),
    "endless.jsonl.gz": (lambda: gzip.compress(b'{"prompt": "') + _gigabyte(), "line 1 has over 20,000,000 characters"),
    "endless.csv.gz": (lambda: gzip.compress(b"prompt\n") + _gigabyte(), "line 2 has over 20,000,000 characters"),
}


def _gigabyte():
    return gzip.compress(b"a" * 2**20) * 1024
