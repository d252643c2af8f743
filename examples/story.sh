#!/bin/sh
# On classic Swarm over Mesos, the third run below said "no resources available" although the
# first two had finished, and `docker rm -f` then hung.
#
#     stower up --node count=2,cpus=1 -- sh examples/story.sh
#
# With no engine or no Docker CLI:  CLI=stower IMAGE=host stower up ...
set -eu
cli=${CLI:-docker}
image=${IMAGE:-busybox}

echo "Two containers fill both nodes:"
$cli run -d --name first -c 1 -m 100 "$image" sleep 999
$cli run -d --name second -c 1 -m 100 "$image" sleep 999
stower nodes

echo "They end, and hold nothing from then on. So the third starts:"
$cli stop -t 0 first second
$cli run -d --name third -c 1 -m 100 "$image" sleep 999
$cli ps -a

echo "Removing all three leaves nothing used:"
$cli rm -f first second third
stower nodes
