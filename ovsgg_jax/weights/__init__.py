"""Pretrained weights: conversion from other formats, and this package's model directories."""
