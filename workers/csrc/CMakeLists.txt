cmake_minimum_required(VERSION 3.18)
project(truedraft_native NONE)
