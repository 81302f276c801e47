# A harness of one turn, for `reflexd improve --eval`. It succeeds if the reply has the word "crate".
url=${OPENAI_BASE_URL#http://}
host=${url%%/*}
body='{"model": "frontier", "messages": [{"role": "user", "content": "'$REFLEXD_CASE'"}]}'
exec 3<>"/dev/tcp/${host%:*}/${host#*:}"
printf '%s\r\n' "POST /${url#*/}/chat/completions HTTP/1.0" "Host: $host" \
  "Authorization: Bearer $OPENAI_API_KEY" "Content-Type: application/json" \
  "Content-Length: ${#body}" "" >&3
printf %s "$body" >&3
grep -q crate <&3 && exit
echo "That takes a crate."
exit 1
