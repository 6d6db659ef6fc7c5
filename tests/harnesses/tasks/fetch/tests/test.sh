#!/bin/bash
getent hosts other.test && ! getent hosts pypi.test && grep -qx hello /work/page
echo $(($? == 0)) >/logs/verifier/reward.txt
