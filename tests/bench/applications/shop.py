"""A Django site that renders a form and a table on each request."""

from django import forms
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, HttpResponse
from django.template import Context, Engine
from django.urls import path

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="unused")
application = get_wsgi_application()
PAGE = Engine().from_string("{{ form.as_p }}{% for row in rows %}<p>{{ row.name|title }} {{ row.price|floatformat:2 }}{% endfor %}")


class Order(forms.Form):
    name = forms.CharField()
    email = forms.EmailField()
    count = forms.IntegerField(min_value=1)


def basket(request: HttpRequest) -> HttpResponse:
    rows = [{"name": f"book number {index}", "price": index / 3} for index in range(30)]
    return HttpResponse(PAGE.render(Context({"form": Order(request.GET), "rows": rows})))


urlpatterns = [path("", basket)]
