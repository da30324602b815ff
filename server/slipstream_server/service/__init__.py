"""What every API calls: it checks a request, submits token ids and streams the text back."""
