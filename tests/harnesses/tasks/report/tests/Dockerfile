FROM dsec/base
COPY test.sh /tests/
