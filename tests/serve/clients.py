"""Holds the server, started as the KServe manifest starts it, to the clients of Triton, KServe and Prometheus.

usage: clients.py SERVER FOLDER, where FOLDER has the model.kiln that the test in protocol.rs writes
"""

import asyncio
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import kserve
import numpy as np
import tritonclient.http as triton
import yaml
from httpx import HTTPStatusError
from kserve.protocol.infer_type import RequestedOutput
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ROWS = np.array([[1.5, -2], [3, 0.1]], np.float32)
LISTS = [np.array([1, 0, 0, 7]).astype(dtype) for dtype in ["?", "u1", "i1", "i4", "i8", "f2", "f4", "f8"]]


def check_fields(value: object, kind: str) -> None:
    """Each field of `value` must be one that KServe's generated class for `kind` has, if it has one."""
    if kind.startswith("list["):
        assert isinstance(value, list), f"{value!r} is no {kind}"
        for item in value:
            check_fields(item, kind[5:-1])
    elif known := getattr(kserve.models, kind, None):
        assert isinstance(value, dict), f"{value!r} is no {kind}"
        kinds = {known.attribute_map[name]: own for name, own in known.openapi_types.items()}
        for field, inner in value.items():
            check_fields(inner, kinds[field])


def manifest_arguments(folder: str) -> tuple[str, list[str]]:
    """The name of the manifest's service, and the server's arguments, for loopback."""
    runtime, service = yaml.safe_load_all(Path("examples/kserve/kserve.yaml").read_text())
    check_fields(runtime, "V1alpha1ServingRuntime")
    check_fields(service, "V1beta1InferenceService")
    name, model = service["metadata"]["name"], service["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    text = json.dumps(runtime["spec"]["containers"][0]["args"] + model["args"])
    text = text.replace("{{.Name}}", name).replace("/mnt/models", folder).replace("0.0.0.0:8080", "127.0.0.1:0")
    return name, json.loads(text)


def check_triton(address: str, name: str) -> None:
    client = triton.InferenceServerClient(address, concurrency=8)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(name)
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata(name)
    assert metadata["inputs"] == [{"name": "args.0", "datatype": "FP32", "shape": [-1, 2]}]

    def given(array: np.ndarray, binary: bool = True) -> list[triton.InferInput]:
        tensor = triton.InferInput("args.0", list(array.shape), np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array, binary_data=binary)
        return [tensor]

    for array in LISTS:
        for binary_in, binary_out in [(True, True), (True, False), (False, True), (False, False)]:
            wanted = [triton.InferRequestedOutput("result", binary_data=binary_out)]
            result = client.infer(np_to_triton_dtype(array.dtype), given(array, binary_in), outputs=wanted)
            np.testing.assert_array_equal(result.as_numpy("result"), array[::-1], strict=True)
    result = client.infer(name, given(ROWS), model_version=metadata["versions"][0], request_id="7")
    assert result.get_response()["id"] == "7"
    calls = [client.async_infer(name, given(ROWS + number)) for number in range(32)]
    for number, call in enumerate(calls):
        np.testing.assert_array_equal(call.get_result().as_numpy("result"), (ROWS + number) * 2, strict=True)
    try:
        client.infer(name, given(ROWS[:, :1].copy()))
    except InferenceServerException as error:
        assert error.status() == "400" and "has shape [2, 1]" in error.message()
    else:
        raise AssertionError("a wrong shape was served")


async def check_kserve(url: str, name: str) -> None:
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, name) and not await client.is_model_ready(url, "absent")

        async def infer(model: str, array: np.ndarray, binary: bool) -> np.ndarray:
            tensor = kserve.InferInput("args.0", list(array.shape), np_to_triton_dtype(array.dtype))
            tensor.set_data_from_numpy(array, binary_data=binary)
            wanted = [RequestedOutput("result", parameters={"binary_data": binary})]
            request = kserve.InferRequest(model, [tensor], request_outputs=wanted)
            return np.asarray((await client.infer(url, request, model_name=model)).outputs[0].as_numpy())

        for binary in [True, False]:
            np.testing.assert_array_equal(await infer(name, ROWS, binary), ROWS * 2, strict=True)
            # This client neither sends halves as JSON nor gives back those that it is sent.
            for array in [own for own in LISTS if own.dtype != np.float16]:
                got = await infer(np_to_triton_dtype(array.dtype), array, binary)
                np.testing.assert_array_equal(got, array[::-1], strict=True)
        try:
            await infer(name, ROWS[0], True)
        except HTTPStatusError as error:
            assert "compiled for f32[rows, 2]" in str(error)
        else:
            raise AssertionError("a wrong rank was served")


def check_prometheus(url: str, name: str) -> None:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == "tracekiln_requests_total"]
    assert {own.labels["code"]: own.value for own in samples if own.labels["model"] == name} == {"200": 35, "400": 2}


def main(program: str, folder: str) -> None:
    name, arguments = manifest_arguments(folder)
    with subprocess.Popen([program, *arguments], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            check_triton(url.removeprefix("http://"), name)
            asyncio.run(check_kserve(url, name))
            check_prometheus(url, name)
        finally:
            server.terminate()
    assert server.returncode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
