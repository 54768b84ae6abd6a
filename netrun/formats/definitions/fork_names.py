"""What forks of Caffe have and netrun lacks, so that an error can say where it comes from."""

from typing import NamedTuple


class Fork(NamedTuple):
    repository: str
    names: str  # layer types, and fields or values as Message.name
    advice: str = ""


_FORKS = (
    Fork(
        "weiliu89/caffe",
        """AnnotatedData MultiBoxLoss DetectionEvaluate LayerParameter.annotated_data_param
        LayerParameter.multibox_loss_param LayerParameter.detection_evaluate_param""",
        "netrun runs SSD's deploy nets, but training and scoring with SSD's own layers is out of its scope",
    ),
    Fork(
        "weiliu89/caffe",
        """TransformationParameter.resize_param TransformationParameter.noise_param TransformationParameter.crop_h
        TransformationParameter.crop_w TransformationParameter.distort_param TransformationParameter.expand_param
        TransformationParameter.emit_constraint SolverParameter.plateau_winsize""",
    ),
    Fork(
        "NVIDIA/caffe",
        """DetectNetTransformation LayerParameter.detectnet_groundtruth_param DataParameter.shuffle
        LayerParameter.detectnet_augmentation_param SolverParameter.larc SolverParameter.larc_eta
        SolverParameter.larc_policy SolverParameter.rampup_interval SolverParameter.rampup_lr""",
    ),
    Fork(
        "yjxiong/caffe",
        """VideoData LayerParameter.video_data_param TransformationParameter.fix_crop TransformationParameter.is_flow
        TransformationParameter.max_distort TransformationParameter.more_fix_crop TransformationParameter.multi_scale
        TransformationParameter.scale_ratios""",
    ),
    Fork(
        "facebookarchive/C3D",
        """Convolution3D Pooling3D LayerParameter.convolution3d_param LayerParameter.pooling3d_param
        LayerType.CONVOLUTION3D LayerType.POOLING3D LayerType.VIDEO_DATA ConvolutionParameter.kernel_depth
        ConvolutionParameter.temporal_pad PoolingParameter.kernel_depth PoolingParameter.temporal_stride
        ImageDataParameter.new_length ImageDataParameter.show_data ImageDataParameter.use_image""",
    ),
    Fork(
        "alexgkendall/caffe-segnet",
        """DenseImageData LayerParameter.dense_image_data_param LossParameter.class_weighting
        LossParameter.weight_by_label_freqs""",
    ),
    Fork("daijifeng001/caffe-rfcn", "LossParameter.pre_fixed_normalizer NormalizationMode.PRE_FIXED"),
    Fork(
        "intel/caffe",
        """BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM LayerParameter.box_annotator_ohem_param
        LayerParameter.quantization_param""",
    ),
    Fork(
        "eric612/MobileNet-YOLO",
        """LaneData YoloSeg Yolov3DetectionOutput LayerParameter.yolo_seg_param
        LayerParameter.yolov3_detection_output_param""",
    ),
    Fork("kvmanohar22/caffe", "BboxData SqueezeDetLoss LayerParameter.bbox_data_param LayerParameter.squeezedet_param"),
    Fork("sanghoon/caffe", "Proposal LayerParameter.proposal_param"),
    Fork("wy1iu/sphereface", "MarginInnerProduct LayerParameter.margin_inner_product_param"),
    Fork("junhyukoh/caffe-lstm", "Lstm LayerParameter.lstm_param"),
    Fork("lltcggie/caffe", "CropCenter LayerParameter.crop_center_param"),
    Fork("s9xie/hed", "ImageLabelmapData"),
)
FORK_OF = {name: fork for fork in _FORKS for name in fork.names.split()}
