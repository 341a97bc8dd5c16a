# @package _global_
experiment: unpaged
