"""A Ray cluster on loopback: prints its address, and lasts until standard input is closed.

ray_cluster.py GPUS_OF_A_WORKER[,CPUS]...
"""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# Ray starts this process even with the dashboard and usage statistics off, and it asks the clouds' metadata addresses
# which of them it runs on.
assert hasattr(Node, "start_api_server")
Node.start_api_server = lambda *args, **kwargs: None

LOCAL = {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
NOTICE_DEATH_SOON = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}

cluster = Cluster(enable_token_auth=False)
try:
    cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, _system_config=NOTICE_DEATH_SOON, **LOCAL)
    for gpus, _, cpus in (word.partition(",") for word in sys.argv[1:]):
        cluster.add_node(num_cpus=int(cpus or 1), num_gpus=int(gpus), **LOCAL)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
