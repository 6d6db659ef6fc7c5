FROM dsec/base
WORKDIR /app
RUN printf 'def add(a, b):\n    return a - b\n' > sums.py
