services:
  main:
    depends_on:
      stock:
        condition: service_healthy
  stock:
    build: stock
    command: python3 server.py
    environment:
      PORT: 8000
    healthcheck:
      test: ["CMD", "curl", "-sf", "localhost:8000"]
      interval: 1s
      retries: 30
