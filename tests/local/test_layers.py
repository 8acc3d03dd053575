"""File-system snapshots as this provider keeps them."""

from sandyard_conformance.probes import exists, shell
from sandyard_server.providers.local.storage import MAX_SAVED_LAYERS

DESCRIBE = "cd {}; find . -printf '%p %y %m %U:%G %n %l %T@\\n' | sort; cat plain; du -k sparse | cut -f1"
FILL = """
mkdir -p {0}/closed; cd {0}; echo text >plain; ln plain hard; ln -s /nowhere link; mkfifo pipe
truncate -s 1G sparse; echo x >closed/file
chown 7:8 plain closed 2>/dev/null; chmod 4755 plain; chmod 0 closed
"""


def saved_folders(host):
    return [
        *host.server.state_dir.glob("providers/local/layers/*"),
        *host.server.state_dir.glob("providers/local/seeds/*"),
    ]


def test_a_fork_has_the_same_owners_modes_links_times_and_holes(make):
    box = make()
    for folder in ("/opt/tree", "/workspace/tree"):
        shell(box, FILL.format(folder))
    with box.fork()[0] as copy:
        for folder in ("/opt/tree", "/workspace/tree"):
            assert shell(copy, DESCRIBE.format(folder)) == shell(box, DESCRIBE.format(folder))


def test_a_long_line_of_forks_keeps_every_change_in_few_layers(host, make, load):
    box = make(image=load("plain"))
    shell(
        box,
        "mkdir -p /opt; cd /opt; mkdir replaced to-file; touch replaced/old to-folder to-file/x; rm /bin/vi",
    )
    changes = {
        2: "rm -r /opt/replaced; mkdir /opt/replaced; touch /opt/replaced/new",
        3: "rm /opt/to-folder; mkdir /opt/to-folder; rm -r /opt/to-file; touch /opt/to-file",
        4: "rm /opt/gen-1; rm -r /root",
        MAX_SAVED_LAYERS: "mkdir /root; rm /opt/gen-2",
    }
    last = MAX_SAVED_LAYERS + 2
    for generation in range(last):
        shell(box, f"touch /opt/gen-{generation}; {changes.get(generation, '')}")
        with box:
            box = box.fork()[0]
    with box:
        expected = {f"gen-{n}" for n in range(last) if n not in (1, 2)}
        expected |= {"replaced", "replaced/new", "to-file", "to-folder/"}
        listing = shell(box, "cd /opt; find * ! -name to-folder; find to-folder/ -type d; ls -A /root")
        assert set(listing.split()) == expected
        assert not exists(box, "/bin/vi")
        assert len(saved_folders(host)) == 2
    assert saved_folders(host) == []


def test_forks_share_what_was_installed(host, make):
    box = make()
    shell(box, "head -c 8000000 /dev/urandom >/opt/installed")
    copies = box.fork(5)
    try:
        assert len({shell(each, "cksum /opt/installed") for each in (box, *copies)}) == 1
        assert len(list(host.server.state_dir.glob("providers/local/**/opt/installed"))) == 2
    finally:
        for copy in copies:
            copy.delete()


WRITER = """
import itertools, os
for number in itertools.count():
    for path in ("/opt/count", "/workspace/count"):
        with open(path + ".new", "w") as file:
            file.write(str(number))
        os.rename(path + ".new", path)
    if number == 0:
        print("up", flush=True)
"""


def test_a_snapshot_is_of_one_moment_where_there_is_a_freezer(host, make):
    box = make()
    shell(box, "mkdir /opt/many; cd /opt/many; seq 300 | xargs touch")
    next(box.spawn(["python3", "-c", WRITER]))
    with box.fork()[0] as copy:
        if host.can("stats"):
            first, second = map(int, shell(copy, "cat /opt/count; echo; cat /workspace/count").split())
            assert first - second in (0, 1)
        assert shell(copy, "ls /opt/many | wc -l") == "300\n"
    shell(box, 'was=$(cat count); while [ "$(cat count)" = "$was" ]; do sleep 0.01; done', timeout=60)
