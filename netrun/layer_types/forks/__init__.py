"""The layers that Caffe's forks and other frameworks add: a file for each family."""
