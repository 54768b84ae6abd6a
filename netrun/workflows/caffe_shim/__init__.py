"""What stands in for an installed Caffe, so that its scripts run unedited."""
