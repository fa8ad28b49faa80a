"""What a cache hit must notice."""

import torch
import torch.nn.functional as F
from support import assert_near

import megapick as mp


def test_a_list_of_any_class_may_change_between_calls(conv):
    class Sizes(list):
        pass

    mp.configure(force="im2col")
    stride = Sizes([1, 1])
    mp.conv2d(*conv, stride=stride)
    stride[0] = 2
    assert_near(mp.conv2d(*conv, stride=stride), F.conv2d(*conv, stride=(2, 1)))
