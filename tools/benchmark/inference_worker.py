"""Times one engine's forward pass, from a NumPy array to NumPy arrays, and prints the result as JSON."""

import json
import math
import os
import sys

import numpy as np
from clock import median_ms


def netrun_pass(job, path):
    import netrun

    netrun.set_threads(job["threads"])
    netrun.set_precision(job["precision"])
    net = netrun.Net(f"{path}.prototxt", netrun.TEST, f"{path}.caffemodel")

    def forward(x):
        net.blobs[job["input"]].reshape(*x.shape)
        return list(net.forward(**{job["input"]: x}).values())

    return forward


def opencv_pass(job, path):
    import cv2

    cv2.setNumThreads(job["threads"])

    def forward(x):
        net.setInput(x)
        return net.forward(outputs)

    try:
        net = cv2.dnn.readNetFromCaffe(f"{path}.prototxt", f"{path}.caffemodel")
        outputs = net.getUnconnectedOutLayersNames()
        forward(np.zeros(job["shape"], np.float32))
    except cv2.error:
        print(json.dumps({"ms": math.inf, "norm": 0}))
        sys.exit()
    return forward


def onnx_runtime_pass(job, path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it would report usage to its makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(f"{path}.onnx", options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {job["input"]: x})


def openvino_pass(job, path):
    sys.modules["openvino_telemetry"] = None  # it would report usage to its makers
    import openvino

    precision = {"float32": "f32", "bfloat16": "bf16"}[job["precision"]]
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": job["threads"]}
    request = openvino.Core().compile_model(f"{path}.onnx", "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()


def main():
    job = json.loads(sys.argv[1])
    engines = {
        "netrun": netrun_pass,
        "OpenCV": opencv_pass,
        "ONNX Runtime": onnx_runtime_pass,
        "OpenVINO": openvino_pass,
    }
    forward = engines[job["engine"]](job, f"{job['folder']}/net")
    random = np.random.default_rng(0)
    x = random.standard_normal(job["shape"], np.float32)
    norm = sum(float(np.linalg.norm(y.astype(float))) for y in forward(x))

    def steps(count):
        for _ in range(count):
            shape = (*x.shape[:2], *random.integers(job["sides"][0], x.shape[2:])) if job["sides"] else x.shape
            forward(x.ravel()[: math.prod(shape)].reshape(shape))

    print(json.dumps({"ms": median_ms(steps, job["seconds"]), "norm": norm}))


if __name__ == "__main__":
    main()
