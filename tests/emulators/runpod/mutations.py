"""The two GraphQL mutations that create a pod, behind a real GraphQL parser."""

from graphql import build_schema, graphql_sync

from . import catalog
from .account import require

_POD_FIELDS = """
    name: String, imageName: String, dockerArgs: String, env: [EnvironmentVariableInput], ports: String
    cloudType: CloudTypeEnum, countryCode: String, dataCenterId: String, supportPublicIp: Boolean, startSsh: Boolean
    gpuTypeId: String, gpuCount: Int, minVcpuCount: Int, minMemoryInGb: Int
    minCudaVersion: String, allowedCudaVersions: [String], containerRegistryAuthId: String
    containerDiskInGb: Int, volumeInGb: Int, networkVolumeId: String, volumeMountPath: String
"""
SCHEMA = build_schema(f"""
    enum CloudTypeEnum {{ SECURE COMMUNITY ALL }}
    input EnvironmentVariableInput {{ key: String!, value: String! }}
    input PodFindAndDeployOnDemandInput {{ {_POD_FIELDS} }}
    input PodRentInterruptableInput {{ {_POD_FIELDS} bidPerGpu: Float }}
    type Pod {{ id: String!, name: String! }}
    type Query {{ unused: Boolean }}
    type Mutation {{
        podFindAndDeployOnDemand(input: PodFindAndDeployOnDemandInput): Pod
        podRentInterruptable(input: PodRentInterruptableInput!): Pod
    }}
""")


def execute(account, query):
    """The reply's body. Failures, too, travel with status 200."""

    def on_demand(_info, input):
        return _create(account, input, bid=None)

    def spot(_info, input):
        return _create(account, input, bid=input.get("bidPerGpu", 0))

    root = {"podFindAndDeployOnDemand": on_demand, "podRentInterruptable": spot}
    return graphql_sync(SCHEMA, query, root_value=root).formatted


def _create(account, given, bid):
    gpus = given.get("gpuCount", 1)
    enough = given.get("minVcpuCount", 0) <= gpus * catalog.VCPUS_PER_GPU
    require(enough and given.get("minMemoryInGb", 0) <= gpus * catalog.GB_PER_GPU, account.no_stock_text)
    cuda = {key: given[key] for key in ("minCudaVersion", "allowedCudaVersions") if key in given}
    request = {
        "name": given["name"],
        "image": given["imageName"],
        "args": given.get("dockerArgs", ""),
        "env": {pair["key"]: pair["value"] for pair in given.get("env", [])},
        "ports": [port for port in given.get("ports", "").split(",") if port],
        "cloud": "COMMUNITY" if given.get("cloudType") == "COMMUNITY" else "SECURE",
        "gpu": {"id": given["gpuTypeId"], "count": gpus, **cuda},
        "disk": given.get("containerDiskInGb", 20),
        "registry": given.get("containerRegistryAuthId"),
        "startSsh": given.get("startSsh", False),
        "dataCenterIds": [given["dataCenterId"]] if "dataCenterId" in given else [],
    }
    if "networkVolumeId" in given:
        mount = {"volumeId": given["networkVolumeId"], "path": given.get("volumeMountPath", "/workspace")}
        request["mounts"] = {"network": [mount]}
    return account.create_pod(request, bid, given.get("countryCode"), given.get("supportPublicIp", False))
