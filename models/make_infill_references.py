"""Record what llama.cpp's /infill writes with Granite 4.0 350M, for tests/python/test_infill.py.

    make_infill_references.py path/to/llama-server granite-4.0-350m-bf16.gguf

The file is what llama.cpp's convert_hf_to_gguf.py makes of ibm-granite/granite-4.0-350m.
"""

import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

SETTINGS = {"n_predict": 24, "temperature": 0}
CASES: list[dict[str, Any]] = [
    {"input_prefix": "def add(a, b):\n    ", "input_suffix": "\n\n\nprint(add(1, 2))\n"},
    {"input_prefix": "fn main() {\n    let mut total = 0;\n    for ", "input_suffix": "\n    }\n}\n"},
    {
        "input_prefix": "# Größe in 米\nimport math\n\ndef area(radius):\n",
        "prompt": "    return ",
        "input_suffix": "\n",
    },
    {
        "input_prefix": "from shop import total_price\n\ncart = [3, 4]\nprint(",
        "input_suffix": ")\n",
        "input_extra": [{"filename": "shop.py", "text": "def total_price(items, tax):\n    return sum(items) * tax\n"}],
    },
]


def ask(port: int, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(f"http://127.0.0.1:{port}/infill", json.dumps(body).encode())
    for _ in range(120):
        try:
            with urllib.request.urlopen(request) as reply:
                return json.load(reply)
        except urllib.error.URLError:
            # The server is still loading.
            time.sleep(0.5)
    sys.exit("llama-server did not answer")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    references = []
    with subprocess.Popen([sys.argv[1], "--model", sys.argv[2], "--port", str(port), "--ctx-size", "4096"]) as server:
        try:
            for case in CASES:
                reply = ask(port, case | SETTINGS)
                expected = {name: reply[name] for name in ("content", "stop_type", "tokens_evaluated")}
                references.append({"request": case | SETTINGS, "reply": expected})
        finally:
            server.terminate()
    Path(__file__).with_name("infill.expected.json").write_text(json.dumps(references, indent=1) + "\n")


if __name__ == "__main__":
    main()
