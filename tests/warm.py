"""A Python that starts at once: its processes are forked from a server that has imported torch and transformers.

Importing takes nine tenths of a tiny run. `python()` is a script that stands in for the interpreter: it hands its
arguments, environment and streams to the server, passes signals on, and ends as the forked process does. That process
sees the script as `sys.executable`, so the supervisor and the ranks that it starts are warm too.

A forked process is no child of whoever started it, and libraries have read the environment already. So tests of the
process tree, of memory and of the environment start the real interpreter.
"""

import json
import os
import select
import signal
import socket
import sys

_FOLDER = "SHARDWISE_TEST_WARM"
SHARED_CACHE = "SHARDWISE_TEST_CACHE"  # has what is known of models, for all workers; .ci/run has one for all targets
_READ_ON_IMPORT = ("HF_", "XDG_", "HOME", "PYTHONPATH", "PYTHON_EXEC")
_OFFLINE = "HF_HUB_OFFLINE"  # each forked process reads this one anew
_PRELOADED = """
    torch._dynamo torch._inductor.compile_fx torch.distributed.run torch.distributed.fsdp torch.distributed.tensor
    transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto accelerate.commands.accelerate_cli
    transformers.models.llama.modeling_llama transformers.models.mistral.modeling_mistral peft
    matplotlib.figure matplotlib.backends.backend_svg hydra pydantic.main jinja2 typer rich.console
    shardwise.cli shardwise.commands.train shardwise.worker.session shardwise.admission.admit
    shardwise.launchers.ending shardwise.launchers.hangs matplotlib.style
"""
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def reserve():
    """Once for all of pytest's workers. Returns the folder, whose removal ends the server."""
    import tempfile

    os.environ[_FOLDER] = folder = tempfile.mkdtemp(prefix="warm-")
    os.environ[f"{_FOLDER}_ENV"] = _sensitive(os.environ)
    os.environ[f"{_FOLDER}_OWNER"] = str(os.getpid())
    return folder


def python(env=None):
    """The real interpreter where `env` would have made the libraries behave otherwise."""
    import subprocess
    from pathlib import Path

    from filelock import FileLock

    if _FOLDER not in os.environ or _sensitive(env or os.environ) != os.environ[f"{_FOLDER}_ENV"]:
        return sys.executable
    folder = Path(os.environ[_FOLDER])
    with FileLock(folder / "lock"):
        if not (script := folder / "python").exists():
            command = [sys.executable, "-P", __file__, folder]
            server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True)
            assert server.stdout.readline() == b"ready\n"
            here = str(Path(__file__).parent)
            script.write_text(
                f"#!{sys.executable} -IS\nimport sys\nsys.path.append({here!r})\n"
                f"import warm\nwarm.stand_in({str(folder)!r})\n"
            )
            script.chmod(0o755)
    return str(script)


def real_process(process):
    """The forked process that a `psutil.Process` stands in for, or else itself."""
    from pathlib import Path

    import psutil

    note = Path(os.environ[_FOLDER], str(process.pid))
    return psutil.Process(int(note.read_text())) if note.exists() else process


def cache_that_knows_models(folder):
    """A value for SHARDWISE_CACHE that is empty but for what any test has found out about a model."""
    from pathlib import Path

    (shared := Path(os.environ[SHARED_CACHE], "models").absolute()).mkdir(parents=True, exist_ok=True)
    folder.mkdir(exist_ok=True)
    (folder / "models").symlink_to(shared)
    return str(folder)


def admit_each_model_once():
    """That takes over a second. A test with an empty cache still misses, and gets what an earlier admission found."""
    from pathlib import Path
    from unittest.mock import patch

    from shardwise.assets import cache_folder
    from shardwise.stored import describe
    from shardwise.stored.cache import cached

    admit, shared = describe._admit, Path(os.environ[SHARED_CACHE]).resolve()

    def once(settings, name, code):
        if code or os.path.realpath(cache_folder() / "models") == str(shared / "models"):
            return admit(settings, name, code)
        with patch.dict(os.environ, SHARDWISE_CACHE=str(shared)):
            return cached(
                [settings, None], lambda: admit(settings, name, None), lambda text: describe.UNTRIED not in text
            )

    describe._admit = once


def _sensitive(env):
    return repr(sorted((name, env[name]) for name in env if name.startswith(_READ_ON_IMPORT) and name != _OFFLINE))


def stand_in(folder):
    arguments = sys.argv[1:]
    if "-m" not in arguments[:3]:
        os.execv(sys.executable, [sys.executable, *arguments])
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and "RANK" in os.environ
        server.connect(f"{folder}/{'deepspeed' if uses_deepspeed else 'plain'}")
        request = {"arguments": arguments, "env": dict(os.environ), "parent": os.getppid()}
        socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, os.open(".", os.O_RDONLY)])
        pid = int(server.recv(32))
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: os.kill(pid, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        status = int(server.recv(32))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _serve(folder):
    import gc
    import importlib
    import weakref
    from pathlib import Path
    from unittest.mock import patch

    gc.disable()
    for module in _PRELOADED.split():
        importlib.import_module(module)
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):  # as in a rank, or bitsandbytes asks for a kernel
        importlib.import_module("peft.tuners.lora.bnb")
    admit_each_model_once()
    for finalizer in weakref.finalize._registry:  # or each process would unregister torch's operators as it ends
        finalizer.atexit = False
    listeners = {name: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for name in ("plain", "deepspeed")}
    for name, listener in listeners.items():
        listener.bind(f"{folder}/{name}")
        listener.listen(64)
    print("ready", flush=True)
    log = os.open(f"{folder}/server.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)

    # DeepSpeed changes the process that imports it, so its ranks have a server of their own.
    name = "plain" if os.fork() else "deepspeed"
    while Path(folder).exists() and Path("/proc", os.environ[f"{_FOLDER}_OWNER"]).exists():
        if not select.select([listeners[name]], [], [], 1)[0]:
            continue
        if name == "deepspeed" and name not in sys.modules:
            os.environ["DS_ACCELERATOR"] = "cpu"
            importlib.import_module("shardwise.engines.zero.engine")
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with listeners[name].accept()[0] as client:
            if not os.fork():
                gc.enable()
                _attend(client, Path(folder))
    os._exit(0)


def _attend(client, folder):
    """Forks the process, and kills it if its stand-in dies first."""
    import ctypes
    import struct
    from pathlib import Path

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        peer, *_ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        message, descriptors, *_ = socket.recv_fds(client, 2**20, 4)
        theirs = [Path(f"/proc/{peer}/ns/{kind}") for kind in ("net", "uts", "pid", "mnt")]
        foreign = [path.open() for path in theirs if path.readlink() != Path("/proc/self/ns", path.name).readlink()]
        for namespace in foreign:  # of a node of the SLURM sandbox
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        if not (pid := os.fork()):
            _become(json.loads(message), descriptors, client, str(folder / "python"))
        for descriptor in descriptors:
            os.close(descriptor)
        (note := folder / str(peer)).write_text(str(pid))
        if client in select.select([client, os.pidfd_open(pid)], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        note.unlink()
        client.send(b"%d" % status)
    finally:
        os._exit(0)


def _become(request, descriptors, client, executable):
    import atexit
    import runpy
    import threading
    import traceback
    from pathlib import Path

    *streams, working_folder = descriptors
    os.fchdir(working_folder)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    hub = sys.modules["huggingface_hub.constants"]
    hub.HF_HUB_OFFLINE = os.environ.get(_OFFLINE, "").upper() in hub.ENV_VARS_TRUE_VALUES
    os.getppid = lambda: request["parent"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    with client:
        client.send(b"%d" % os.getpid())  # which differs inside a node

    arguments = request["arguments"]
    options, (module, *sys.argv[1:]) = arguments[: arguments.index("-m")], arguments[arguments.index("-m") + 1 :]
    added = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.executable, sys.path[:0] = executable, added if "-P" in options else [str(Path.cwd()), *added]
    status = 0
    try:
        for hook in [Path(path, "sitecustomize.py") for path in added if Path(path, "sitecustomize.py").exists()][:1]:
            exec(compile(hook.read_text(), hook, "exec"), {})
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as exit_:
        status = exit_.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status if isinstance(status, int) else 1)


if __name__ == "__main__":
    _serve(sys.argv[1])
