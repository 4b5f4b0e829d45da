#!/bin/bash
set -eu
start-app
