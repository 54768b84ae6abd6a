"""What forks of Caffe have and netrun lacks, so that an error can say where it comes from."""

# By repository: layer types, and fields or values as Message.name.
_NAMES = {
    "weiliu89/caffe": "TransformationParameter.noise_param",
    "NVIDIA/caffe": """DetectNetTransformation LayerParameter.detectnet_groundtruth_param
        LayerParameter.detectnet_augmentation_param SolverParameter.larc SolverParameter.larc_eta
        SolverParameter.larc_policy""",
    "yjxiong/caffe": "SegData LayerParameter.seg_data_param TransformationParameter.original_image",
    "chuckcho/video-caffe": "VideoDataParameter.is_color VideoDataParameter.root_folder",
    "facebookarchive/C3D": """LayerType.DECONVOLUTION3D LayerType.VIDEO_DATA ImageDataParameter.new_length
        ImageDataParameter.show_data ImageDataParameter.use_image VideoDataParameter.use_image""",
    "intel/caffe": "LayerParameter.quantization_param",
    "eric612/MobileNet-YOLO": """LaneData YoloSeg Yolov3 LayerParameter.yolo_seg_param LayerParameter.yolov3_param
        AnnotatedDataParameter.yolo_data_jitter AnnotatedDataParameter.yolo_data_type
        Yolov3DetectionOutputParameter.gaussian_box""",
    "gklz1982/caffe-yolov2": """BoxData EvalDetection RegionLoss LayerParameter.eval_detection_param
        LayerParameter.region_loss_param""",
    "happynear/caffe-windows": """ChannelScale InnerDistance LayerParameter.inner_distance_param
        AccuracyParameter.min_is_better""",
    "HyeonwooNoh/caffe": "LayerType.ELTWISE_ACCURACY LayerType.WINDOW_SEG_DATA UnpoolMethod.AVE UnpoolMethod.TILE",
    "senlinuc/caffe_ocr": "DenseBlock LayerParameter.denseblock_param",
    "torrvision/crfasrnn": """MultiStageMeanfield LayerParameter.multi_stage_meanfield_param
        LayerType.MULTI_STAGE_MEANFIELD""",
    "kvmanohar22/caffe": "BboxData SqueezeDetLoss LayerParameter.bbox_data_param LayerParameter.squeezedet_param",
    "lltcggie/caffe": "CropCenter LayerParameter.crop_center_param",
}
FORK_OF = {name: fork for fork, names in _NAMES.items() for name in names.split()}
