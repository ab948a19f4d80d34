"""A `docker` for fake machines that records its command lines. It runs no engine: `exec` runs on the machine itself.

`Machine(files=docker.FILES)` installs it. `python -m tests.emulators.docker` prints it.
"""

# Containers are files in /var/tmp/docker, and running ones have a file in /dev/shm too, which a reboot clears.
SCRIPT = r"""#!/bin/bash
state=/var/tmp/docker
mkdir -p $state
{ printf '%s\0' "$@"; printf '\36'; } >>$state/calls
refuse() { echo "Error response from daemon: $*" >&2; exit 1; }
known() { [ -e "$state/container.$1" ] || refuse "No such container: $1"; }

if [ "$1" = --config ]; then config=$2; shift 2; fi
last=${!#}
case $1 in
login) tee "$config/config.json" >$state/password ;;
pull) [ -s "$config/config.json" ] || refuse "pull access denied for $last" ;;
create)
    [[ $* != *missing* ]] || refuse "manifest unknown"
    [ ! -e "$state/container.${2#--name=}" ] || refuse "the name is already in use"
    touch "$state/container.${2#--name=}" ;;
container) known "$last" ;;
start) known "$last"; touch "/dev/shm/running.$last" ;;
ps) ls $state | sed -n 's/^container\.//p' ;;
stop) known "$last"; rm -f "/dev/shm/running.$last" ;;
rm) rm -f "$state/container.$last" "/dev/shm/running.$last" ;;
exec)
    [ -e "/dev/shm/running.$3" ] || refuse "container $3 is not running"
    IN_CONTAINER=$3 exec "${@:4}" ;;
*) echo "docker: unknown command: docker $1" >&2; exit 125 ;;
esac
"""

FILES = {"/usr/local/bin/docker": SCRIPT}


def calls(machine):
    """The arguments of each call so far."""
    log = machine.path("/var/tmp/docker/calls").read_text()
    return [call.split("\0")[:-1] for call in log.split("\x1e")[:-1]]


def password(machine):
    """What the last `docker login` read from its input."""
    return machine.path("/var/tmp/docker/password").read_text()


if __name__ == "__main__":
    print(SCRIPT)
