"""Shares the Hub's cache with huggingface_hub, in both directions:  python tests/reference/check_hub.py BUILD

Both download from BUILD/hub_server on the loopback interface, whose folder tests/programs/hub_server.c describes.
A TLS server in front of it checks what the tests of the programs cannot. That needs the `openssl` program.
"""

import hashlib
import os
import select
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import WeakFileLock

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
REPO, COMMIT = "org/tiny", "0123456789abcdef0123456789abcdef01234567"
PUBLISHED = Path("hub") / REPO / COMMIT
SHARD = "model-00001-of-00002.safetensors"
FILES = ["config.json", "tokenizer.json", "model.safetensors.index.json", SHARD, "model-00002-of-00002.safetensors"]
ABSENT = "chat_template.jinja"
results = []


def report(holds, what):
    results.append(bool(holds))
    print(f"{'ok:' if holds else 'FAILED'} {what}")


def etag_of(name):
    contents = (PUBLISHED / name).read_bytes()
    if name.endswith(".safetensors"):
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def publish():
    PUBLISHED.mkdir(parents=True)
    (PUBLISHED / "commit").write_text(COMMIT)
    (PUBLISHED.parent / "main").symlink_to(COMMIT)
    for name in FILES:
        source = FIXTURES / "tokenizers/smollm.json" if name == "tokenizer.json" else FIXTURES / "llama" / name
        shutil.copy(source, PUBLISHED / name)
        (PUBLISHED / f"{name}.etag").write_text(etag_of(name))


def new_requests():
    """The server's log since the last call."""
    log = Path("requests")
    lines = log.read_text() if log.exists() else ""
    log.write_text("")
    return lines


class Clients:
    """Our program and huggingface_hub, each set to the local server and to no token but the one that it is given."""

    def __init__(self, driver, endpoint):
        self.driver, self.endpoint = driver, endpoint

    def start_ours(self, cache, **variables):
        environment = {"HF_HOME": "home", "HF_HUB_CACHE": cache, "HF_ENDPOINT": self.endpoint} | variables
        command = [self.driver, "all", REPO]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def ours(self, cache, **variables):
        """Whether it gave a folder with the published files, and its messages."""
        return finish(self.start_ours(cache, **variables))

    def theirs(self, cache, name):
        return huggingface_hub.hf_hub_download(REPO, name, cache_dir=cache, endpoint=self.endpoint, token=False)

    def fill_with_theirs(self, cache):
        for name in FILES:
            self.theirs(cache, name)
        try:
            self.theirs(cache, ABSENT)
        except EntryNotFoundError:
            return
        raise AssertionError(f"the server has {ABSENT}")


def finish(process):
    output, messages = process.communicate(timeout=60)
    folder = Path(output.strip())
    works = process.returncode == 0
    return works and all((folder / name).read_bytes() == (PUBLISHED / name).read_bytes() for name in FILES), messages


def layout_of(cache):
    """The model's links and files, without the marks of the missing files that only one side asks for."""
    folder = Path(cache) / "models--org--tiny"
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {
        str(path.relative_to(folder)): (
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
            path.stat().st_mode,
        )
        for path in paths
        if ".no_exist" not in path.parts or path.name == ABSENT
    }


def check_our_cache(clients):
    works, messages = clients.ours("ours")
    report(works, f"we download the model {messages}")
    new_requests()
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, cache_dir="ours").state_dict()
    original = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "llama").state_dict()
    report(all(torch.equal(model[name], original[name]) for name in original), "transformers loads its weights offline")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO, cache_dir="ours")
    report(tokenizer.encode("the fox"), "transformers loads its tokenizer offline")
    huggingface_hub.constants.HF_HUB_OFFLINE = False

    scan = huggingface_hub.scan_cache_dir("ours")
    found = [(repo.repo_id, repo.refs["main"].commit_hash, repo.nb_files) for repo in scan.repos]
    report(found == [(REPO, COMMIT, len(FILES))] and not scan.warnings, "huggingface_hub's scan finds it in order")
    mark = huggingface_hub.try_to_load_from_cache(REPO, ABSENT, cache_dir="ours")
    report(mark is huggingface_hub._CACHED_NO_EXIST, "huggingface_hub reads our mark of a missing file")
    for name in FILES:
        clients.theirs("ours", name)
    report("GET" not in new_requests(), "huggingface_hub downloads none of it again")


def check_their_cache(clients, cache, has_links):
    huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS = not has_links
    clients.fill_with_theirs(cache)
    what = f"huggingface_hub's cache {'with' if has_links else 'without'} links"
    report(any(path.is_symlink() for path in Path(cache).rglob("*")) == has_links, f"this is {what}")
    if has_links:
        report(layout_of(cache) == layout_of("ours"), f"{what} has the same names, links, bytes and modes as ours")
    new_requests()
    works, messages = clients.ours(cache, HF_HUB_OFFLINE="1")
    report(works and not new_requests(), f"{what} serves us offline {messages}")
    works, messages = clients.ours(cache)
    requests = new_requests()
    report(works and "GET" not in requests and ABSENT not in requests, f"{what} saves us every download {messages}")


def check_lock(clients):
    lock = Path("locked/.locks/models--org--tiny") / f"{etag_of(SHARD)}.lock"
    lock.parent.mkdir(parents=True)
    report((Path("theirs") / lock.relative_to("locked")).parent.is_dir(), "huggingface_hub has its locks where we do")
    with WeakFileLock(lock):
        process = clients.start_ours("locked")
        has_spoken, _, _ = select.select([process.stderr], [], [], 30)
        waits = has_spoken and "waiting for another process" in process.stderr.readline()
        waits = waits and f"sent {SHARD}" not in new_requests()
    works, messages = finish(process)
    report(waits and works, f"we wait for huggingface_hub's lock {messages}")


def check_tls(clients):
    tokens = []

    class Redirector(BaseHTTPRequestHandler):
        """Describes each file itself if `describes` is set, and sends every request on to the plain server."""

        describes = True

        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            name = self.path.rsplit("/", 1)[1]
            self.send_response(302 if name in FILES else 404)
            if name in FILES and self.describes:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("X-Linked-Etag", etag_of(name))
            self.send_header("Location", clients.endpoint + self.path)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    certify += " -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(certify.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server = HTTPServer(("127.0.0.1", 0), Redirector)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    secure = {"HF_ENDPOINT": f"https://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_secret"}

    works, messages = clients.ours("untrusted", **secure)
    report(not works and "certificate" in messages and not tokens, "a server with an unknown certificate is refused")
    for variable in ["SSL_CERT_FILE", "CURL_CA_BUNDLE"]:
        works, messages = clients.ours(variable, **secure, **{variable: "cert.pem"})
        report(works, f"{variable} makes it known {messages}")
    requests = new_requests()
    stays = set(tokens) == {"Bearer hf_secret"} and "GET" in requests and "hf_secret" not in requests
    report(stays, "the token does not follow a redirect from https to http")
    Redirector.describes = False
    works, messages = clients.ours("downgraded", **secure, SSL_CERT_FILE="cert.pem")
    report(not works and "from https to http" in messages, "a file's hash is not taken from behind such a redirect")
    server.shutdown()


def main(build):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # It would send a request to the real Hub.
    os.environ["no_proxy"] = "*"
    publish()
    addresses = subprocess.run([build / "hub_server"], check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    clients = Clients(build / "hub_driver", endpoint=addresses[1])
    try:
        check_our_cache(clients)
        check_their_cache(clients, "theirs", has_links=True)
        check_their_cache(clients, "copies", has_links=False)
        check_lock(clients)
        check_tls(clients)
    finally:
        os.kill(int(addresses[0]), signal.SIGTERM)
    print(f"{sum(results)} passed, {results.count(False)} failed, 0 skipped")
    return int(not all(results))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build_folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        sys.exit(main(build_folder))
