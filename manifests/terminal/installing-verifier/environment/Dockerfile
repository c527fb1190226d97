FROM BASE_IMAGE
WORKDIR /app
COPY service.ini .
