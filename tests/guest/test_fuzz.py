import subprocess
from pathlib import Path

from harness import FULL_SIZE, REPOSITORY, require
from sandyard_server.providers.guest.wire import U32, Ask, blob, frame, text, texts


def test_the_frame_parser_survives_fuzzing(tmp_path):
    require("clang")
    guest, fuzzer, corpus = REPOSITORY / "server" / "guest", tmp_path / "fuzzer", tmp_path / "corpus"
    sources = [Path(__file__).with_name("fuzz_frames.c"), guest / "wire.c", guest / "base.c"]
    flags = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror"]
    subprocess.run(["clang", *flags, "-I", guest, *sources, "-o", fuzzer], check=True)
    corpus.mkdir()
    request = frame(Ask.EXEC, text("id") + U32.pack(1) + texts([b"sh", b"-c"]) + blob(b"input"))
    (corpus / "seed").write_bytes(bytes([7, 244, 1, 5, 3, 0, 0, 0, 0]) + request * 2)
    runs = 5_000_000 if FULL_SIZE else 30_000
    done = subprocess.run(
        [fuzzer, "-seed=1", f"-runs={runs}", "-max_len=400", corpus],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert f"Done {runs} runs" in done.stderr
