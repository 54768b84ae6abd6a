"""Small nets that `netrun.dnn` and OpenCV 4 both run. This file needs only NumPy, so that either can load it.

To record OpenCV's results, run it with a Python that has OpenCV 4.
"""

from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("opencv_results.npz")


def layer(kind, bottoms, tops, options="", name=None):
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name or kind.lower()}" type: "{kind}" {" ".join(blobs)} {options} }}\n'


def detection_output(options):
    """Flat offsets and scores, and then priors."""
    common = "num_classes: 3 background_label_id: 0 keep_top_k: 12 code_type: CENTER_SIZE"
    return layer("DetectionOutput", "y z priors", "found", f"detection_output_param {{ {common} {options} }}")


CONVOLUTION = "convolution_param { num_output: 2 kernel_size: 3 }"
IMAGE = {"x": (2, 4, 5, 6)}
SSD_INPUTS = {"x": (2, 1, 2, 2), "image": (2, 1, 20, 30), "y": (2, 48), "z": (2, 36)}
PRIORS = layer("PriorBox", "x image", "priors", "prior_box_param { min_size: 10.7 aspect_ratio: 2 variance: 0.2 }")
NMS = "share_location: true nms_param { nms_threshold: 0.6 top_k: 8 eta: 0.5 }"
PROPOSAL = layer(
    "Proposal",
    "x y im_info",
    "regions scores",
    "proposal_param { ratio: [0.5, 2] scale: [1, 3] pre_nms_topn: 40 post_nms_topn: 30 nms_thresh: 0.5 }",
)
RCNN_INPUTS = {"x": (1, 8, 3, 4), "y": (1, 16, 3, 4), "im_info": [[48, 64, 1]]}

# The layers, each input's shape or values, and the shapes of the weights by layer.
CASES = {
    "in place": (
        layer("Convolution", "x", "c", CONVOLUTION) + layer("ReLU", "c", "c") + layer("TanH", "c", "c", name="relu"),
        IMAGE,
        {"c": [(2, 4, 3, 3), (2,)]},
    ),
    "colourisation": (
        layer("Scale", "x", "s", "scale_param { bias_term: false }")
        + layer("Convolution", "s", "c", CONVOLUTION)
        + layer("Silence", "c", ""),
        IMAGE,
        {"scale": [(1, 4)], "c": [(2, 4, 3, 3)]},
    ),
    "two tops": (
        layer("Slice", "x", "a b", "slice_param { slice_point: 1 }")
        + layer("Softmax", "b", "p", "include { phase: TRAIN }"),
        IMAGE,
        {},
    ),
    "one axis": (layer("Reshape", "x", "r", "reshape_param { shape { dim: -1 } }"), {"x": (2, 3)}, {}),
    "LRN": (layer("LRN", "x", "n", "lrn_param { local_size: 3 alpha: 0.5 k: 2 }"), IMAGE, {}),
    "defaults": (
        layer("LRN", "x", "n") + layer("Pooling", "n", "p", "pooling_param { pool: AVE kernel_size: 3 pad_h: 1 }"),
        IMAGE,
        {},
    ),
    "MVN": (layer("MVN", "x", "n", "mvn_param { eps: 0.1 }"), IMAGE, {}),
    "batch's moments": (
        layer("BatchNorm", "x", "n", "batch_norm_param { use_global_stats: false }"),
        {"x": (1, 4, 5, 6)},
        None,  # OpenCV needs them as it reads the net
    ),
    "Axpy": (layer("Axpy", "a x y", "sum"), {"a": (1, 4, 1, 1), "x": (1, 4, 2, 3), "y": (1, 4, 2, 3)}, {}),
    "gate": (layer("Scale", "x a", "s", "scale_param { axis: 0 }"), IMAGE | {"a": (2, 4, 1, 1)}, {}),
    "priors": (
        layer(
            "PriorBox", "x image", "p", "prior_box_param { min_size: 10.7 max_size: 25.5 variance: 0.1 img_size: 9 }"
        ),
        {"x": (1, 1, 2, 3), "image": (1, 1, 20, 30)},
        {},
    ),
    "detections": (PRIORS + detection_output(NMS), SSD_INPUTS, {}),
    "few detections": (PRIORS + detection_output(f"{NMS} confidence_threshold: 1 clip: true"), SSD_INPUTS, {}),
    "no detections": (PRIORS + detection_output(f"{NMS} confidence_threshold: 9"), SSD_INPUTS, {}),
    "proposals": (PROPOSAL, RCNN_INPUTS, {}),
    "Faster R-CNN": (
        PROPOSAL.replace('"x"', '"a"').replace('"y"', '"b"')
        + layer("Slice", "regions", "images corners", "slice_param { slice_point: 1 }")
        + layer("Reshape", "corners", "priors", "reshape_param { shape { dim: [1, 1, -1, 1] } }")
        + detection_output(
            "share_location: false nms_param { nms_threshold: 0.3 } variance_encoded_in_target: true "
            "normalized_bbox: false"
        ),
        {"a": (1, 8, 3, 4), "b": (1, 16, 3, 4), "im_info": [[48, 64, 1]], "y": (1, 360), "z": (1, 90)},
        {},
    ),
}


def results(dnn, name):
    """Everything that the case's net tells, by a name for it."""
    (layers, inputs, weights), random = CASES[name], np.random.RandomState(0)
    text = "".join(f'input: "{blob}"\n' for blob in inputs) + layers
    net = dnn.readNetFromCaffe(
        *(np.frombuffer(file, np.uint8) for file in (text.encode(), b"" if weights is not None else MOMENTS))
    )
    for owner, shapes in (weights or {}).items():
        net.getLayer(net.getLayerId(owner)).blobs = [random.randn(*shape).astype(np.float32) for shape in shapes]
    for blob, shape in inputs.items():
        net.setInput(np.float32(random.randn(*shape) if isinstance(shape, tuple) else shape), blob)
    names = net.getLayerNames()
    told = {"names": names, "ends": net.getUnconnectedOutLayers(), "types": net.getLayerTypes(), "last": net.forward()}
    for layer_name in names:
        told |= {f"{layer_name} {slot}": top for slot, top in enumerate(net.forwardAndRetrieve([layer_name])[0])}
    return {f"{name}: {what}": np.array(value) for what, value in told.items()}


# A caffemodel whose layer "batchnorm" has four means and four variances, each 2, and a weight of 2.
MOMENTS = bytes.fromhex(
    "a2064a0a0962617463686e6f726d3a172a10000000400000004000000040000000403a030a01043a172a100000"
    "00400000004000000040000000403a030a01043a0b2a04000000403a030a0101"
)

if __name__ == "__main__":
    import cv2

    np.savez_compressed(RECORDED, **{key: value for name in CASES for key, value in results(cv2.dnn, name).items()})
