# Two replicas and their ledger. Put model.onnx in models/ and tls.crt and tls.key in tls/, beside this file.
name: zoracle

services:
  oracle:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: zoracle
    deploy:
      replicas: 2
      # For a GPU:
      # resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}
    ports:
      - "50051-50052:50051"
    environment:
      PGPASSWORD: ${LEDGER_PASSWORD:?set LEDGER_PASSWORD}
    volumes:
      - ./oracle.toml:/etc/zoracle/oracle.toml:ro
      - ./models:/models:ro
      - ./tls:/run/zoracle-tls:ro
    depends_on:
      zoracle-postgres:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 30s

  zoracle-postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: zoracle
      POSTGRES_PASSWORD: ${LEDGER_PASSWORD:?set LEDGER_PASSWORD}
    volumes:
      - ledger:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=zoracle"]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  ledger: {}
