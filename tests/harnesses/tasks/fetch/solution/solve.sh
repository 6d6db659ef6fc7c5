#!/bin/bash
getent hosts other.test && exit 1
python3 -c 'import urllib.request as u; u.urlretrieve(open("address").read().strip(), "page")'
