#!/bin/bash
touch /left-by-the-agent
echo "${WORD^^}" >/logs/artifacts/report
