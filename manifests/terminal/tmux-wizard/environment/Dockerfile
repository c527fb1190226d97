FROM BASE_IMAGE
WORKDIR /app
COPY wizard .
RUN chmod +x wizard
