#!/bin/bash
[[ ! -e /left-by-the-agent ]] && grep -qx SANDBOX /logs/artifacts/report
echo $(($? == 0)) >/logs/verifier/reward.txt
